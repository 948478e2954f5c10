"""The generated half of the thread team: the loop over a pass's calls, its barrier, and the workers' wait."""

from tensorlift.backends.cpu.builder import Kernel, Module
from tensorlift.backends.cpu.team import CALL_SLOTS, Job
from tensorlift.backends.cpu.values import I64, PTR, VOID, Bool, Index, Int, Pointer, Variable

# A spinning thread offers its core this often, in case the thread it waits for has none.
SPINS_PER_YIELD = 256
# A millisecond or a few: longer than Python takes between two tokens, and too short to notice when idle.
SPINS_BEFORE_PARKING = 1 << 16
FETCH_STEP_BYTES = 2048
# Half of the smallest second-level caches.
MOST_FETCHED_BYTES = 128 << 10


def add_team_functions(module: Module) -> None:
    """`lead(job)` runs a pass as thread 0. `follow(job, thread, seen)` joins passes until none comes for a while."""
    k = module.function("lead", [PTR])
    (job,) = k.parameters("int64")
    job[Job.ARRIVED_BEFORE] = (job + Job.ARRIVED).load_atomic()
    (job + Job.GENERATION).increment()
    k.call(("run_calls",), _run_calls, job, 0)
    k.ir.ret_void()

    k = module.function("follow", [PTR, I64, I64], I64)
    job, thread, last_seen = k.parameters("int64", None, None)
    seen, idle = Variable(last_seen), Variable(k.index(0))
    for _ in k.loop_while(lambda: idle.value < SPINS_BEFORE_PARKING):
        _spin(k, job, idle)
        with k.when((job + Job.GENERATION).load_atomic() > seen.value):
            k.call(("run_calls",), _run_calls, job, thread)
            seen.value += 1
            idle.value = k.index(0)
    k.ir.ret(seen.value.raw)


def _run_calls(k: Kernel, job: Pointer, thread: Int) -> None:
    threads, calls, profile = job[Job.THREADS], job[Job.CALLS].as_pointer("int64"), job[Job.PROFILE]
    scratch = job[Job.SCRATCH].as_pointer("byte") + thread * job[Job.SCRATCH_BYTES]
    expected = Variable(job[Job.ARRIVED_BEFORE])
    stream, fetched, fetch_end = (Variable(k.index(0)) for _ in range(3))

    def barrier() -> None:
        # The count only grows, so a thread that is slow to leave one barrier cannot be confused by the next.
        expected.value += threads
        (job + Job.ARRIVED).increment()

        def waiting() -> Bool:
            return (job + Job.ARRIVED).load_atomic() < expected.value

        # Memory would stand idle during a wait, so the thread starts on its share of the next weights.
        for _ in k.loop_while(lambda: waiting() & (fetched.value < fetch_end.value)):
            fetched.value.as_pointer("byte").prefetch_all(FETCH_STEP_BYTES, level=2)
            fetched.value += FETCH_STEP_BYTES
        spins = Variable(k.index(0))
        for _ in k.loop_while(waiting):
            _spin(k, job, spins)

    def stamp(slot: Index) -> None:
        with k.when(profile.differs(0)):
            barrier()
            with k.when(thread.equals(0)):
                profile.as_pointer("int64")[slot] = Int(k, k.intrinsic("llvm.readcyclecounter", I64))

    stamp(0)
    for number in k.range(job[Job.CALL_COUNT]):
        function, arguments, waits, start, items, size = (calls[number * CALL_SLOTS + n] for n in range(CALL_SLOTS))
        with k.when(start.differs(stream.value)):
            stream.value, fetched.value = start, start + thread * items // threads * size
            fetch_end.value = (fetched.value + MOST_FETCHED_BYTES).min(start + items * size)
        with k.when(waits.differs(0)):
            barrier()
        function.call(VOID, arguments.as_pointer("int64").raw, thread.raw, threads.raw, scratch.raw)
        stamp(number + 1)
    barrier()


def _spin(k: Kernel, job: Pointer, spins: Variable[Int]) -> None:
    k.target.pause(k)
    spins.value += 1
    with k.when((spins.value % SPINS_PER_YIELD).equals(0)):
        job[Job.YIELD].call(VOID)
