"""Run 2,000 programs with `--hypothesis-profile long --hypothesis-seed N`."""

from hypothesis import given

from tests.support import loops, ranks
from tests.support.programs import Interpreter, loop_of, programs
from tests.support.training import train


def check(program):
    model, loop = Interpreter(program), getattr(loops, program.loop)
    bound = program.largest_region(model)
    backwards = loops.BACKWARDS.get(loop, 1)
    outcome = train(model, loop_of(program), steps=4, backwards=backwards, direct=program.direct, zero=program.zero)
    outcome.assert_right()
    if "stage3_prefetch_bucket_size" not in program.zero:
        assert outcome.left == 0, outcome
        assert outcome.peak <= bound or loop in loops.SECOND_ORDER, (outcome, bound)


@given(programs())
def test_a_random_program_trains_like_plain_pytorch(program):
    ranks.run(check, program)
