"""The generated half of the thread team: claiming the shares of each phase, and waiting for the next."""

from tensorlift.backends.cpu.builder import Kernel, Module
from tensorlift.backends.cpu.team import CALL_SLOTS, Header, Phase, Shared
from tensorlift.backends.cpu.values import I64, PTR, VOID, Bool, Int, Pointer, Variable

# A spinning thread offers its core this often, in case the thread it waits for has none.
SPINS_PER_YIELD = 256
# A millisecond or a few: longer than Python takes between two tokens, and too short to notice when idle.
SPINS_BEFORE_PARKING = 1 << 16
# Looking for unclaimed shares takes cache lines from their owners, so a thread first gives those a few microseconds:
# this many spins for every eight threads.
SPINS_BEFORE_CLAIMING = 128
FETCH_STEP_BYTES = 2048
# Half of the smallest second-level caches.
MOST_FETCHED_BYTES = 128 << 10


def add_team_functions(module: Module) -> None:
    """`lead(shared)` runs a pass as thread 0. `follow(shared, thread)` joins passes until none comes for a while."""
    k = module.function("lead", [PTR])
    (shared,) = k.parameters("int64")
    shared[Shared.FIRST_PHASE] = first = shared[Shared.END_PHASE]
    _stamp(k, shared, k.index(0))
    (shared + Shared.END_PHASE).store_atomic(first + shared[Shared.PHASE_COUNT])
    k.call(("join_pass",), _join_pass, shared, 0)
    k.finish()

    k = module.function("follow", [PTR, I64])
    shared, thread = k.parameters("int64", None)
    idle = Variable(k.index(0))
    for _ in k.loop_while(lambda: idle.value < SPINS_BEFORE_PARKING):
        _spin(k, shared, idle)
        with k.when(_open_phase(shared) < (shared + Shared.END_PHASE).load_atomic()):
            k.call(("join_pass",), _join_pass, shared, thread)
            idle.value = k.index(0)
    k.finish()


def _open_phase(shared: Pointer) -> Int:
    return (shared + Shared.FINISHED).load_atomic() // shared[Shared.THREADS]


def _join_pass(k: Kernel, shared: Pointer, thread: Int) -> None:
    """Until it has claimed a share, a thread cannot know that the pass is still on, and reads nothing of it."""
    threads, end = shared[Shared.THREADS], (shared + Shared.END_PHASE).load_atomic()
    usual_patience = threads.ceil_div(8) * SPINS_BEFORE_CLAIMING
    phase, patience = Variable(_open_phase(shared)), Variable(usual_patience)
    fetched, fetch_end = Variable(k.index(0)), Variable(k.index(0))

    def is_open() -> Bool:
        return (shared + Shared.FINISHED).load_atomic() < (phase.value + 1) * threads

    def run_if_unclaimed(share: Int) -> Bool:
        scratch = shared[Shared.SCRATCH].as_pointer("byte") + share * shared[Shared.SCRATCH_BYTES]
        started, claimed = scratch.cast("int64") + Header.STARTED, Variable(k.index(0) > 0)
        with k.when(started.load_atomic().equals(phase.value)):
            claimed.value = started.exchange(phase.value, phase.value + 1)
        with k.when(claimed.value):
            number = phase.value - shared[Shared.FIRST_PHASE]
            slots = shared[Shared.PHASES].as_pointer("int64") + number * Phase.SLOTS
            stream, items, size = slots[Phase.STREAM], slots[Phase.STREAM_ITEMS], slots[Phase.STREAM_ITEM_BYTES]
            start = stream + thread * items // threads * size
            limit = (start + MOST_FETCHED_BYTES).min(stream + items * size)
            fetched.value, fetch_end.value = limit.equals(fetch_end.value).select(fetched.value, start), limit
            _run_calls(k, slots, share, threads, scratch)
            _stamp(k, shared, number + 1)
            (shared + Shared.FINISHED).increment()
        return claimed.value

    for _ in k.loop_while(lambda: phase.value < end):
        run_if_unclaimed(thread)
        spins = Variable(k.index(0))
        for _ in k.loop_while(is_open):
            with k.when(spins.value.equals(patience.value)):
                # A thread that was away in this phase is likely to miss the next one too.
                patience.value = usual_patience
                for distance in k.range(1, threads):
                    patience.value = run_if_unclaimed((thread + distance) % threads).select(0, patience.value)
            # Memory would stand idle during a wait, so the thread starts on its share of the next weights.
            with k.when(fetched.value < fetch_end.value):
                fetched.value.as_pointer("byte").prefetch_all(FETCH_STEP_BYTES, level=2)
                fetched.value += FETCH_STEP_BYTES
            _spin(k, shared, spins)
        phase.value = _open_phase(shared)


def _run_calls(k: Kernel, phase: Pointer, share: Int, threads: Int, scratch: Pointer) -> None:
    for address in k.range(phase[Phase.CALLS], phase[Phase.CALLS_END], 8 * CALL_SLOTS):
        function, arguments = (address.as_pointer("int64")[slot] for slot in range(2))
        function.call(VOID, arguments.as_pointer("int64").raw, share.raw, threads.raw, scratch.raw)


def _stamp(k: Kernel, shared: Pointer, slot: Int) -> None:
    """Every share writes the time, so the one that finishes last leaves its own."""
    with k.when(shared[Shared.PROFILE].differs(0)):
        now = Int(k, k.intrinsic("llvm.readcyclecounter", I64))
        (shared[Shared.PROFILE].as_pointer("int64") + slot).store_atomic(now)


def _spin(k: Kernel, shared: Pointer, spins: Variable[Int]) -> None:
    k.target.pause(k)
    spins.value += 1
    with k.when((spins.value % SPINS_PER_YIELD).equals(0)):
        shared[Shared.YIELD].call(VOID)
