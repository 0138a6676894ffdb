import pytest

from stretto.access import Access
from stretto.errors import ConfigError, ConflictError
from stretto.events import Event
from stretto.plugins.plan import Declaration, make_plan
from stretto.plugins.plan.search import Search

SPARSE, PARAMETERS = {"parameters:sparse"}, {"parameters"}


def at(event, name, role=None, **access):
    return Declaration(name, {event: Access(**access)}, role)


def on_batch(name, role=None, **access):
    return at(Event.AFTER_DATALOADER, name, role, **access)


def checkpointer(name, facts, **access):
    step = Access(writes=PARAMETERS, establishes=facts, **access)
    return Declaration(name, {Event.AFTER_STEP: step, Event.BATCH_END: Access(requires=facts)})


def average(name="EMA", **access):
    return Declaration(name, {Event.BATCH_END: Access(reads=PARAMETERS, **access)}, has_eval_weights=True)


def refusal(*declarations, kind=ConflictError, **arguments):
    with pytest.raises(kind) as caught:
        make_plan(declarations, **arguments)
    return str(caught.value)


PRUNE = checkpointer("Prune", SPARSE)


def test_unordered_writers_are_refused_until_chained():
    pair = on_batch("Rescale", writes={"batch"}), on_batch("AddNoise", writes={"inputs"})
    assert refusal(*pair) == (
        "AddNoise and Rescale both write 'inputs' at AFTER_DATALOADER, so the result depends on their order.\n"
        "Choose one: algorithms=[Chain(AddNoise(...), Rescale(...))]"
    )
    for chain in (("AddNoise", "Rescale"), ("Rescale", "AddNoise")):
        assert make_plan(pair, [chain]).order(Event.AFTER_DATALOADER) == chain


def test_a_fact_vouches_only_for_its_own_key():
    both = (on_batch(name, writes={"batch", "buffers"}, establishes={"batch:sorted"}) for name in "AB")
    assert "both write 'batch' and 'buffers'" in refusal(*both)


def test_a_cycle_gives_the_reason_for_each_edge():
    pair = on_batch("Crop", "augment", reads={"targets"}, writes={"inputs"}), on_batch("Mix", "mix", writes={"batch"})
    assert refusal(*pair).splitlines() == [
        "These algorithms have no order at AFTER_DATALOADER that satisfies all of this:",
        "  Mix before Crop: Mix writes 'targets', which Crop reads",
        "  Crop before Mix: both write 'inputs', and the role 'augment' precedes 'mix'",
        "Choose an order: algorithms=[Chain(Crop(...), Mix(...))]",
    ]
    assert make_plan(pair, [("Crop", "Mix")]).order(Event.AFTER_DATALOADER) == ("Crop", "Mix")


def test_names_order_a_role_even_when_the_first_waits_for_a_writer():
    first, second = on_batch("A", "mix", reads={"targets"}, writes={"inputs"}), on_batch("B", "mix", writes={"inputs"})
    assert make_plan([first, second, on_batch("Z", writes={"targets"})]).order(Event.AFTER_DATALOADER) == tuple("ZAB")


def test_a_chain_cannot_override_a_fact():
    pair = PRUNE, at(Event.AFTER_STEP, "Shake", writes=PARAMETERS)
    message = refusal(*pair, chains=[("Prune", "Shake")])
    assert "Prune requires 'parameters:sparse' at BATCH_END" in message and "Shake breaks it" in message
    assert "AFTER_STEP" in message and message.endswith("algorithms=[Chain(Shake(...), Prune(...))]")
    assert make_plan(pair, [("Shake", "Prune")]).order(Event.AFTER_STEP) == ("Shake", "Prune")


def test_contradictory_chains_are_refused():
    assert "put A and B each before itself" in refusal(on_batch("A"), on_batch("B"), chains=["AB", "BA"])


def test_a_clamp_that_excludes_zero_is_refused_with_pruning():
    assert refusal(PRUNE, checkpointer("Clamp", {"parameters:positive"})).splitlines() == [
        "These algorithms have no order at AFTER_STEP that satisfies all of this:",
        "  Clamp requires 'parameters:positive' at BATCH_END; Clamp establishes it; "
        "Prune breaks it by writing 'parameters'",
        "  Prune requires 'parameters:sparse' at BATCH_END; Prune establishes it; "
        "Clamp breaks it by writing 'parameters'",
        'Remove one of them or, if Clamp keeps it true, add preserves={"parameters:sparse"} to its Access.',
    ]


def test_a_clamp_that_keeps_zeros_is_accepted_with_pruning():
    clamp = at(Event.AFTER_STEP, "ClampWeights", writes=PARAMETERS, preserves=SPARSE)
    assert make_plan([PRUNE, clamp]).order(Event.AFTER_STEP) == ("ClampWeights", "Prune")


def test_a_fact_broken_at_another_event_names_the_breaker():
    mix, smooth = on_batch("Mix", writes={"targets"}), at(Event.BEFORE_LOSS, "Focal", requires={"targets:indices"})
    message = refusal(mix, smooth)
    assert "Focal requires 'targets:indices' at BEFORE_LOSS, but Mix breaks it at AFTER_DATALOADER" in message
    assert 'preserves={"targets:indices"}' in message


def test_the_loop_breaks_facts_too():
    once, user = at(Event.INIT, "Once", establishes=SPARSE), at(Event.BATCH_START, "User", requires=SPARSE)
    message = refusal(once, user)
    assert all(words in message for words in ("User requires", "the optimizer breaks it", "Once at INIT"))
    assert message.endswith('establishes={"parameters:sparse"}) at AFTER_STEP.')
    assert refusal(at(Event.BEFORE_STEP, "User", requires={"gradients:small"})).endswith("at BEFORE_STEP.")
    rate = at(Event.BEFORE_STEP, "User", requires={"optimizer.lr:small"})
    assert "the schedule breaks it" in refusal(rate, scheduled=["optimizer.lr"])


def test_an_epoch_starts_again_only_after_one_has_ended():
    prune = Declaration("Prune", dict.fromkeys((Event.INIT, Event.EPOCH_END), PRUNE.access[Event.AFTER_STEP]))
    assert make_plan([prune, at(Event.EPOCH_START, "User", requires=SPARSE)]).order(Event.EPOCH_START) == ("User",)


def test_only_checkable_facts_are_assumed_of_loaded_data():
    assert list(make_plan([on_batch("A", requires={"targets:indices"})]).assumed) == ["targets:indices"]
    assert "nothing establishes it" in refusal(on_batch("A", requires={"inputs:unit"}))


@pytest.mark.parametrize("fact", ["inputs:floats", "inputs:images"])
def test_facts_that_no_loaded_batch_has_together_are_refused_unless_one_is_made_on_the_way(fact):
    text, picture = on_batch("Text", requires={"inputs:tokens"}), at(Event.BEFORE_FORWARD, "Picture", requires={fact})
    assert refusal(text, picture) == (
        f"Picture requires {fact!r} at BEFORE_FORWARD and Text requires 'inputs:tokens' at AFTER_DATALOADER, but no "
        "batch has both as it is loaded.\nRemove the one that doesn't suit your data."
    )
    render = on_batch("Render", writes={"inputs"}, requires={"inputs:tokens"}, establishes={fact})
    assert list(make_plan([text, picture, render]).assumed) == ["inputs:tokens"]


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        (on_batch("A", writes={"paramters"}), "unknown key 'paramters' at AFTER_DATALOADER. Did you mean 'parameters'"),
        (on_batch("A", preserves={"target:indices"}), "Did you mean 'targets'"),
        (on_batch("A", reads={"optimiser.lr"}), "Did you mean 'optimizer.lr'"),
        (on_batch("A", requires={"sparse"}), '"key:word"'),
        (on_batch("A", reads={"gradients"}), "Declare it at BEFORE_STEP."),
        (on_batch("A", writes={"architecture"}), "Declare it at INIT."),
        (at(Event.BATCH_END, "A", writes={"loss"}), "writes 'loss' at BATCH_END, where it can't be written"),
        (on_batch("A", "blend"), "unknown role 'blend'"),
        (Declaration("A", {}), "declares no events"),
        (Declaration("A", {Event.INIT: {"parameters"}}), "access maps"),
    ],
)
def test_a_malformed_declaration_is_refused(declaration, words):
    assert words in refusal(declaration, kind=ConfigError)


def test_access_refuses_a_bare_string():
    with pytest.raises(ConfigError, match='writes={"inputs"}'):
        Access(writes="inputs")


def test_names_are_unique():
    assert "2 algorithms are called 'A'" in refusal(on_batch("A"), on_batch("A"), kind=ConfigError)


def test_a_hyperparameter_has_one_owner():
    warm, decay = on_batch("Warm", writes={"optimizer.lr"}), at(Event.EPOCH_END, "Decay", writes={"optimizer.lr"})
    message = refusal(warm, decay, chains=[("Warm", "Decay")])
    assert "Warm (at AFTER_DATALOADER) and Decay (at EPOCH_END) both write 'optimizer.lr'" in message
    assert "schedulers=None" in refusal(warm, scheduled=["optimizer.lr"])
    both = Declaration("Both", {**warm.access, **decay.access})
    plan = make_plan([both, on_batch("Momentum", writes={"optimizer.momentum"})], scheduled=["optimizer.betas"])
    assert plan.writers(Event, "optimizer.lr") == ["Both", "Both"]


def test_evaluation_weights_have_one_provider_and_no_writer():
    assert "EMA and SWA both replace 'parameters'" in refusal(average(), average("SWA"))
    assert "the write would be lost" in refusal(average(), at(Event.EVAL_END, "Reset", writes=PARAMETERS))


@pytest.mark.parametrize(
    "others",
    [[PRUNE], [at(Event.BATCH_END, "Mask", establishes=SPARSE), at(Event.BATCH_END, "Prune", requires=SPARSE)]],
)
def test_evaluation_weights_must_keep_the_facts_of_batch_end(others):
    assert "Prune requires 'parameters:sparse' at BATCH_END, but EMA breaks it" in refusal(average(), *others)
    assert "EMA" in make_plan([average(preserves=SPARSE), *others]).order(Event.BATCH_END)


def test_explain_gives_each_order_and_its_reasons():
    smooth = on_batch("Smooth", "smooth", writes={"targets"}, requires={"targets:indices"})
    plan = make_plan([smooth, on_batch("Mix", "mix", writes={"targets"})])
    assert plan.explain({Event.BATCH_END: ["Bar"]}).splitlines() == [
        "AFTER_DATALOADER",
        "  1. Smooth: writes targets; requires targets:indices",
        "  2. Mix: writes targets",
        "       after Smooth: Smooth requires 'targets:indices', which Mix breaks",
        "BATCH_END",
        "  callbacks: Bar",
        "Checked on the first batch: Smooth requires 'targets:indices' at AFTER_DATALOADER",
    ]
    assert make_plan([]).explain({}) == "No algorithms or callbacks."


def test_independent_algorithms_are_never_compared_with_each_other(monkeypatch):
    sizes, find = [], Search.find
    monkeypatch.setattr(Search, "find", lambda *given: sizes.append(len(order := find(*given))) or order)
    names = [f"Reader{number:03}" for number in range(200)]
    access = {Event.AFTER_DATALOADER: Access(reads={"parameters"}, requires={"inputs:floats"})}
    assert make_plan(Declaration(name, access) for name in names[::-1]).order(Event.AFTER_DATALOADER) == tuple(names)
    assert set(sizes) == {1}
