"""Every pair of built-in algorithms trains to the same bits in both orders, or is refused for a true reason."""

from functools import cache
from itertools import combinations

import pytest

from scripts import compatibility_table
from stretto import ConflictError, algorithms
from tests.algorithms.catalogue import (
    ON_TOKENS,
    RECIPES,
    ROUNDING,
    SAME_ARITHMETIC,
    distance,
    stop_after,
    trained,
    trainer_with,
)
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*found no")

REFUSED = {
    # Evaluation and export take one set of weights.
    ("EMA", "SWA"): "both replace 'parameters' from EVAL_START on",
    # Token ids can't be blended, or moved along a gradient.
    **{
        (name, "SequenceLengthWarmup"): "'inputs:floats'.*no batch has both"
        for name in ("AdversarialTraining", "MixUp")
    },
    # A batch of tokens has no pixels.
    **{
        (name, "SequenceLengthWarmup"): "'inputs:images'.*no batch has both"
        for name in ("ColOut", "CutMix", "CutOut", "ProgressiveResizing", "RandAugment")
    },
}
ACCEPTED = [pair for pair in combinations(sorted(algorithms.__all__), 2) if pair not in REFUSED]


@cache
def alone(name, tokens, length):
    return trained([name], tokens=tokens, max_duration=length, audit="off")


@pytest.mark.parametrize("pair", ACCEPTED, ids="-".join)
@pytest.mark.usefixtures("no_trial_evaluation")  # The recipes have it.
def test_a_pair_gives_the_same_bits_in_both_orders_and_both_act(pair):
    length = "12ba" if "SkipSpikes" in pair else "2ba"  # It judges a step by earlier ones.
    together = trained(pair, max_duration=length)
    assert_same_bits(together, trained(pair[::-1], max_duration=length, audit="off"))
    for name, other in (pair, pair[::-1]):
        effect = distance(together, alone(other, not ON_TOKENS.isdisjoint(pair), length))
        assert effect < ROUNDING if name in SAME_ARITHMETIC else effect > ROUNDING, name


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_a_pair_that_no_run_can_hold_is_refused_at_planning_by_both_names(pair):
    for names in (pair, pair[::-1]):
        with pytest.raises(ConflictError, match=REFUSED[pair]) as caught:
            trainer_with(names)
        assert all(name in str(caught.value) for name in pair)


@pytest.mark.parametrize(
    "names",
    [*RECIPES.values(), sorted({*algorithms.__all__} - {"SWA", *ON_TOKENS})],
    ids=[*RECIPES, "all that take images"],
)
def test_a_recipe_needs_no_chain_and_resumes_to_the_bit_in_the_reverse_order(names, tmp_path):
    arguments = {"max_duration": "4ba", "grad_accum": 2, "precision": "bf16"}
    for _ in range(2):
        resumed = trained(names[::-1], run_dir=tmp_path, callbacks=stop_after(3), audit="off", **arguments)
    assert distance(resumed, trained(names, **arguments)) == 0


def test_the_docs_tables_are_the_planners():
    text = compatibility_table.PAGE.read_text("utf-8")
    assert compatibility_table.updated(text) == text, "Run python scripts/compatibility_table.py"
    assert f"pairs, {len(ACCEPTED)} train" in text
