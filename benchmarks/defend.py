"""`nl.defend` against SLSQP. Run with `python -m benchmarks.defend`."""

import nljax as nl
from benchmarks.common import print_header, print_row, time_call, time_first_call
from tests.references.defence_reference import sample_game, solve_with_slsqp


def main():
    print_header("targets", "w", "ms", "gap", "SLSQP starts", "×", "gain over SLSQP")
    for target_count, mixed, starts in [
        (10, False, 20),
        (100, False, 20),
        (1000, False, 1),
        (10_000, False, 0),
        (100, True, 20),
    ]:
        game = sample_game(2027, target_count, mixed)
        seconds, plan = time_call(nl.defend, *game)
        payoff_range, slsqp_cells = game[1].max() - game[2].min(), ["", ""]
        if starts:
            slsqp_seconds, value = time_call(solve_with_slsqp, *game, starts, repeats=1)
            assert value <= plan.value + 1e-6 * payoff_range
            assert value <= plan.upper_bound
            slsqp_cells = [slsqp_seconds / seconds, f"{(plan.value - value) / payoff_range:.0e}"]
        gap = f"{(plan.upper_bound - plan.value) / payoff_range:.0e}"
        print_row(
            target_count, "mixed" if mixed else "< 0", 1e3 * seconds, gap, starts, *slsqp_cells
        )
    print_header("targets", "first call, s")
    setup = "from benchmarks.defend import sample_game; game = sample_game(2027, 1000, False)"
    print_row(1000, time_first_call(setup, "nl.defend(*game)"))


if __name__ == "__main__":
    main()
