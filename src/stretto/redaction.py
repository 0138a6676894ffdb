"""Replaces secrets in what is recorded or shown: credentials in URLs, and text under a name that says it is secret.

Redacting twice changes nothing more, and two values that differ only in a secret are equal once redacted.
"""

import re
import traceback
from typing import Any
from urllib.parse import unquote

REDACTED = "***"

_USER_AND_PASSWORD = re.compile(
    r"(?:(?<=://)|(?<=:///))(?<!github://)(?![A-Za-z]:[/\\])"  # Not org:repo@branch, and not a Windows drive.
    r"[^\s/:\[]*:(?!:|\d+[/?#,'\"])"  # Not a chained URL, and not a port.
    r"((?:(?!://)\S)*?(?:@[^\s/@'\"]*)*)@"  # A password may hold an unescaped @, or a / as AWS's keys do.
)
# Only over HTTP is a lone user name a token. Elsewhere it is a login, a container or a repository.
_LONE_USER = re.compile(r"(?i)(?:(?<=http://)|(?<=https://))([^\s/?#:@'\"]+)@")
_QUERY = re.compile(r"\?([\w.%-]+=(?:(?!::)[^\s'\"<>#])*)(?<![.,:;)\]])")
_SIGNATURE = re.compile(r"(?i)(x-\w+-)?signature|sig|hmac")
# What S3, GCS, CloudFront and Azure put beside a signature. It changes each time that a URL is signed.
_PART_OF_SIGNATURE = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|\w*access(key)?id|expires|policy|key-pair-id|keyname|s[a-z]{1,2}|sk[ot]id|s[au]oid|scid"
)
# name=value, as in a command line or a connection string, and 'name': 'value', as in a printed dict.
_NAME_BEFORE_VALUE = re.compile(r"(?<![\w.-])([\w.-]+)(?:=|['\"]: ?(?=['\"]))")
_VALUE = re.compile(r"(?<=')[^'\n]+|(?<=\")[^\"\n]+|[^\s'\"&;,)}]+(?<![.:])")
_NOT_TEXT = re.compile(r"(?i)[-+\d._]+|true|false|none|null")
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GROUP_OF_SECRETS = re.compile(r"(.* )?(secrets|credentials?|creds|auth|passwords|cookies|(api|access) ?(keys|tokens))")
_SECRET = re.compile(
    r".*(password|passwd|passphrase|secret|authorization| pwd|(db|smtp|ftp|user) pass)|(.* )?cookie"
    r"|(.* )?(api|access|secret|private|account|app|auth|client|consumer|encryption|license|master|sas|service|shared"
    r"|signing|ssh|storage|subscription|aws|azure|hf|wandb|comet|openai|anthropic) ?key( id)?"
    r"|(.* )?webhook( url)?"
)
_VOCABULARY_TOKEN = re.compile(
    r"(.* )?(pad|padding|bos|eos|sos|eot|eod|eoi|boi|unk|unknown|sep|cls|class|mask|blank|start|end|stop|begin|special"
    r"|image|video|audio|prefix|suffix|middle|delimiter|separator|placeholder|initializer|instance|trigger|lang"
    r"|language|task|first|last|next|per|by|sub|tik) ?token"
)
_BRACKETED = re.compile(r"\s*(<.*>|\[.*\])\s*")


def names_secret(name: object) -> bool:
    """Whether a key or a dotted path names a secret. Its last words decide, so `token_file` and `tokenizer` don't."""
    words = _words(name)
    if words.endswith("token"):
        return not _VOCABULARY_TOKEN.fullmatch(words)
    return bool(_SECRET.fullmatch(words) or _GROUP_OF_SECRETS.fullmatch(words))


def redact_urls(text: str) -> str:
    """`text` without the credentials and signatures of the URLs in it."""
    text = _USER_AND_PASSWORD.sub(f"{REDACTED}@", _LONE_USER.sub(f"{REDACTED}@", text))
    return _QUERY.sub(lambda match: f"?{_redact_query(match[1])}", text)


def redact_text(text: str, url: str = "") -> str:
    """`text` without the secrets in its URLs, or those that it gives a name to, as in `password=...`.

    Args:
        url: What the text is about. A client's error may quote its password out of context.
    """
    text = _redact_named_values(_BEARER.sub(REDACTED, redact_urls(text)))
    for match in (*_USER_AND_PASSWORD.finditer(url), *_LONE_USER.finditer(url)):
        for piece in (match[1], unquote(match[1]), *re.split("[/?#@]", match[1])):
            text = text.replace(piece, REDACTED) if len(piece) > 3 else text
    return text


def redact(value: Any, name: object = "") -> Any:
    """A copy of nested dicts and lists, without the secrets in their text. Numbers stay as they are.

    Args:
        name: The key that `value` is under.
    """
    if isinstance(value, str):
        return REDACTED if _is_secret(name, value) else redact_text(value)
    if isinstance(value, list | tuple):
        flags = [item if isinstance(item, str) and item.startswith("--") and "=" not in item else "" for item in value]
        return [redact(item, flag or name) for item, flag in zip(value, ["", *flags], strict=False)]
    if not isinstance(value, dict):
        return value
    redacted: dict[object, Any] = {}
    all_secret = _GROUP_OF_SECRETS.fullmatch(_words(name))
    for key, item in value.items():
        # `class` and `_target_` say what an object is. s3fs calls the two halves of a credential `key` and `secret`.
        inherits = (all_secret and key != "class" and str(key)[:1] != "_") or (key == "key" and "secret" in value)
        shown = redact_urls(key) if isinstance(key, str) else key
        while shown in redacted:  # Two URLs that differ only in their secrets are still two keys.
            shown = f"{shown}*"
        redacted[shown] = redact(item, "secrets" if inherits else key)
    return redacted


def redact_cause(error: BaseException, url: str = "") -> BaseException:
    """What to raise another error `from`: `error`, or if its traceback would show a secret, a redacted stand-in."""
    chain, link = [], error
    while link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__ or link
    messages = "".join(line for link in chain for line in traceback.format_exception_only(link))
    if redact_text(messages, url) == messages:
        return error
    return RuntimeError(redact_text("".join(traceback.format_exception(error)), url).rstrip())


def _words(name: object) -> str:
    return " ".join(_WORD.findall(str(name)[-100:])).lower()


def _is_secret(name: object, text: str) -> bool:
    is_from_vocabulary = _words(name).endswith("token") and _BRACKETED.fullmatch(text)
    return bool(text) and names_secret(name) and not is_from_vocabulary


def _redact_query(query: str) -> str:
    parameters = [(parameter.partition("=")[0], parameter) for parameter in query.split("&")]
    if any(_SIGNATURE.fullmatch(name) for name, _ in parameters):
        signing = (_SIGNATURE.fullmatch, _PART_OF_SIGNATURE.fullmatch, names_secret)
        return "&".join([*(whole for name, whole in parameters if not any(test(name) for test in signing)), REDACTED])
    return "&".join(
        f"{name}={REDACTED}" if name == "key" or names_secret(name) else whole for name, whole in parameters
    )


def _redact_named_values(text: str) -> str:
    pieces, position = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        is_quoted = text.startswith(("'", '"'), name.end())
        value = name.start() >= position and names_secret(name[1]) and _VALUE.match(text, name.end() + is_quoted)
        if value and _is_secret(name[1], value[0]) and (is_quoted or not _NOT_TEXT.fullmatch(value[0])):
            pieces += [text[position : value.start()], REDACTED]
            position = value.end()
    return "".join([*pieces, text[position:]])
