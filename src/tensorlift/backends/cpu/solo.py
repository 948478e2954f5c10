"""Solo passes: each thread takes whole passes from a list, and runs them alone in an arena of its own.

They have no barriers, and no rows move between cores. In return each thread reads all the weights, so they suit many
texts on a small encoder. The whole list is one call of the team's.
"""

from enum import IntEnum

from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.team import CALL_SLOTS, Header
from tensorlift.backends.cpu.values import VOID, Bool, Variable

SOLO_FUNCTION = "solo_passes"


class Solo(IntEnum):
    """The int64 slots of that call's arguments.

    A pass has a row of VALUE_COUNT `VALUES`. To each of the calls' `ARGUMENTS`, it adds the value that `SOURCES` names,
    or for source −1 its thread's arena. Each thread has a row of `SPARE` for the sums.
    """

    NEXT, PASSES, STOP, VALUES, VALUE_COUNT, ARENAS = range(6)
    CALLS, CALLS_END, ARGUMENTS, ARGUMENT_COUNT, SOURCES, SPARE, SLOTS = range(6, 13)


def add_solo_function(module: Module) -> None:
    """Once the word at STOP is set, no thread takes a second pass. NEXT is left at the number that have run."""
    k, table = module.team_function(SOLO_FUNCTION)
    stop, values, arenas, arguments, sources, spare = (
        table[slot].as_pointer("int64")
        for slot in (Solo.STOP, Solo.VALUES, Solo.ARENAS, Solo.ARGUMENTS, Solo.SOURCES, Solo.SPARE)
    )
    own, counter = spare + k.thread * table[Solo.ARGUMENT_COUNT], table + Solo.NEXT
    # `Kernel.balance` counts its loops here, and all threads must agree on that count afterwards.
    loops = k.scratch_memory.cast("int64") + Header.NEXT_ITEM
    loops_before, number = loops.load_atomic(), Variable(k.index(0))

    def is_left() -> Bool:
        number.value = counter.load_atomic()
        return (number.value < table[Solo.PASSES]) & ((number.value < k.threads) | stop.load_atomic().equals(0))

    for _ in k.loop_while(is_left):
        with k.when(counter.exchange(number.value, number.value + 1)):
            given = values + number.value * table[Solo.VALUE_COUNT]
            for slot in k.range(table[Solo.ARGUMENT_COUNT]):
                own[slot] = arguments[slot] + (sources[slot] < 0).select(arenas + k.thread, given + sources[slot])[0]
            for address in k.range(table[Solo.CALLS], table[Solo.CALLS_END], 8 * CALL_SLOTS):
                function, offset = (address.as_pointer("int64")[slot] for slot in range(2))
                function.call(VOID, (own + offset).raw, k.index(0).raw, k.index(1).raw, k.scratch_memory.raw)
    loops.store_atomic(loops_before)
    k.finish()
