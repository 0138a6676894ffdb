"""From a file's bytes and the overrides to plain values, and back."""

import math

import pytest

from stretto import StrettoError
from stretto.cli.run_file.document import read_document
from stretto.cli.run_file.parsing import Fields, Items
from stretto.cli.run_file.problems import Problems
from tests.cli.commands import RUN


def plain(node):
    if isinstance(node, Fields):
        return {key: plain(field) for key, field in node.fields.items()}
    return [plain(item) for item in node.items] if isinstance(node, Items) else node.value


@pytest.fixture
def read(tmp_path):
    def run(content, *overrides):
        path, problems = tmp_path / "réglage final.yaml", Problems()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        document = read_document(path, overrides, problems)
        problems.raise_any()
        return plain(document.root)

    return run


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-3", 0.001), ("1E+3", 1000.0), (".5", 0.5), ("-2", -2), ("50_000", 50000), ("010", 10), ("0x1F", 31)],
        *[("3e4tok", "3e4tok"), ("off", "off"), ("no", "no"), ("1:30", "1:30"), ("2024-01-31", "2024-01-31")],
        *[("True", True), ("null", None), ("~", None), ("'1e-3'", "1e-3"), ('"None"', "None"), ("-.inf", -math.inf)],
        ("[1, {b: 2.0}]", [1, {"b": 2.0}]),
    ],
)
def test_a_value_is_read_as_yaml_1_2_in_the_file_and_in_an_override(read, text, value):
    assert repr(read(f"a: {text}")) == repr(read("a: 0", f"a={text}")) == repr({"a": value})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_same_run_is_read_however_the_file_was_saved(read, encoding, newline):
    text = f"---\n# Première\n{RUN}run_dir: C:\\runs\\été 1\n...\n"
    assert read(text.replace("\n", newline).encode(encoding)) == read(RUN) | {"run_dir": "C:\\runs\\été 1"}


def test_anchors_merge_in_order_and_an_override_changes_one_use(read):
    text = "x-a: &a {p: 1, q: [1]}\nx-b: &b {p: 2, r: 2}\none: {r: 3, <<: [*a, *b]}\ntwo: *a\n"
    assert read(text, "two.q.0=9") == {"one": {"p": 1, "q": [1], "r": 3}, "two": {"p": 1, "q": [9]}}


def test_overrides_replace_append_and_make_mappings_in_order(read):
    overrides = ["a[0].b=2", "a.1.c=x=y", "d.e.f=s3://bucket/run #1", "g=1", "g=2", "h.i=*"]
    expected = {"a": [{"b": 2}, {"c": "x=y"}], "d": {"e": {"f": "s3://bucket/run #1"}}, "g": 2, "h": {"i": "*"}}
    assert read("a: [{b: 1}]\nh: null", *overrides) == expected


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
LADDER = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
REFUSED = {
    "duplicate": ("a:\n  b: 1\n  'b': 2", r":3: a\.b: This key is given twice, first on line 2"),
    "tab": ("a:\n\tb: 1", ":2: a: This is not valid YAML.*not tabs"),
    "open bracket": ("a: [1, 2\nb: 3", "not valid YAML.*starts on line 1"),
    "fence": ("```yaml\na: 1\n```", ":1: .*Markdown"),
    "pasted space": ("a:\xa0\n  b: 1", "no-break spaces"),
    "no space": ("a:1", ":1: This is 'a:1'.*key: value"),
    "list": ("- a", "This is a list"),
    "comments": ("# nothing", "This is null"),
    "two documents": ("a: 1\n---\nb: 2", ":3: A second document"),
    "python tag": ("a: !!python/name:os.getcwd ''", "tag !!python/name:os.getcwd is not supported"),
    "unknown anchor": ("a: &base 1\nb: *bas", r":2: b: \*bas .* Did you mean \*base"),
    "cycle": ("a: &a [*a]", "no complete anchor"),
    "merged number": ("a: {<<: 1}", "merges mappings"),
    "None": ("run_dir: None", "run_dir: .*Write null"),
    "interpolation": ("run_dir: runs/${seed}", "no .* interpolation"),
    "curly quotes": ("run_dir: \u201cruns\u201d", "typographic quotes"),
    "no-break space": ("a:\n\xa0\xa0b: 1", r":2: .*\\xa0.* invisible"),
    "escaped path": ('run_dir: "C:\\runs\\new"', "single quotes"),
    "bad escape": ('run_dir: "C:\\Users"', "single quotes"),
    "legacy encoding": ("# été\na: 1".encode("cp1252"), "Cannot tell the encoding"),
    "size": ("a: 1\n" + "#" * 2**18, "limit of 262,144 bytes"),
    "nesting": ("a: " + "[" * 10**5, "more than 32 deep"),
    "nesting by alias": (LADDER, "more than 32 deep"),
    "aliases": (BOMB, "limit of 10,000 keys and values"),
    "aliased text": (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 30}]", "limit of 262,144 characters"),
    "modules": ("_modules_: absent", "_modules_: 'absent' is no folder"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, message):
    with pytest.raises(StrettoError, match=message) as caught:
        read(content)
    assert "réglage final.yaml" in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        *[(each, "Write key.path=value") for each in ("a", "=1", "+a=1", "a..b=1", "a[x]=1")],
        ("a=", "Write null"),
        ("a.b=1", "a: This is '1', which has no key 'b'"),
        ("list.2=1", "or 1 to append"),
        ("list.first=1", "Give an index"),
        ("a=[1,", "not valid YAML"),
        ("x-size=2", "would change nothing"),
        ("b." * 40 + "b=1", "32 deep"),
    ],
)
def test_a_bad_override_is_quoted_and_the_next_is_still_read(read, override, message):
    with pytest.raises(StrettoError, match=f"(?s)2 problems.*override '.*{message}.*override 'second'"):
        read("a: 1\nlist: [1]", override, "second")
