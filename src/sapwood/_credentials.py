"""Masks what looks like a credential in source code, since cores and pages are sent to other people.

A value is masked for its shape, wherever it stands, or for the name that it is given. `token` and `key` are everyday
words in a model's code, so under these names alone a value must also look random.

>>> print(masked('login(password="hunter2"); pad_token = "<pad>"; key = "image"'))
login(password="***"); pad_token = "<pad>"; key = "image"
"""

import re

MASK = "***"

_SECRET_NAME = r"""
    (?: pass(?:word|wd|phrase) | (?<![a-z])pwd | (?:db|smtp|ftp|mail|admin|user)_pass | secret | credentials?
      | authorization | connection[_-]?string | webhook(?:[_-]?url)?
      | (?: api | access | secret | private | auth | account | client | license | subscription | encryption | signing
          | refresh | session | bearer | bot | sas | hf | hub | huggingface | wandb | comet | neptune | mlflow | kaggle
          | openai | anthropic | aws | azure | github | gitlab | slack | telegram | discord
        ) [_-]? (?:key|token)
    )
"""
_FLAGS = re.IGNORECASE | re.VERBOSE

_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME} (?:_?\d+|_id)? $", _FLAGS)
_IS_EVERYDAY_NAME = re.compile(r"(?:key|token|auth)$", _FLAGS)

_STRING = re.compile(r"""(?P<quote>\"{3}|'{3}|["'])(?P<value>(?:\\.|[^\\\n])*?)(?P=quote)""")
_STRING_OR_COMMENT = re.compile(rf"#.*|{_STRING.pattern}")

_NAMINGS = [
    re.compile(rf"{pattern} [\s(]* [bruf]{{0,2}} \Z", _FLAGS)
    for pattern in (
        r"""\b (?P<name>\w+) \s* : [\w\[\]|.\ ]+ =""",  # api_key: str = ...
        r"""\b (?P<name>[\w-]+) ["']? \]? \s* (?: [=!]?= | : )""",  # env["API_KEY"] = ..., {"api_key": ...}
        r"""\w \( \s* ["'] (?P<name>[\w-]+) ["'] \s* ,""",  # getenv("API_KEY", ...)
        r"""["'] (?P<name>[\w-]+) ["'] [\])] \s+ or""",  # getenv("API_KEY") or ...
        r"""["'] (?P<name>--[\w-]+) ["'] (?: \s*, | [^()]* default \s* = )""",  # "--api-key", default=...
    )
]
"""The ways in which the code before a string gives it a name."""

_SIGNING_IN = re.compile(r"(?: login\( | BasicAuth\( | auth\s*=\s*\( ) [^()=]* \Z", _FLAGS)
"""The code before a positional argument that may be a password."""

_LOOK_BACK = 200
"""How many characters before a string may name it: enough for an `add_argument` of several lines."""

_NAMED_IN_TEXT = re.compile(
    rf"""(?P<kept> {_SECRET_NAME} \\?["']? \s*[=:]\s* \\?["']? | --[\w-]*{_SECRET_NAME} \ + )
        [^\s"'\\;&{{$%<-][^\s"'\\;&]*""",
    _FLAGS,
)
"""Inside a string or a comment, as in `export WANDB_API_KEY=...`. A placeholder such as `{key}` stays."""

_SHAPES = re.compile(
    r"""
      (?P<kept> ://[^\s/:@"']*: ) [^\s/"'{]+ (?=@)
    | (?P<query> [?&] (?i: [\w-]* (?:token|key|signature|sig|credential) ) = ) [^\s&"'{]+
    | (?P<scheme> \b (?:Bearer|Basic|Token) \ ) (?=\S*[\d_=-]) [\w.+/=-]{8,}
    | (?P<hook> hooks\.slack\.com/services/ | discord\.com/api/webhooks/ ) [\w/-]+
    | \b (?: hf | gh[pousr] | [sr]k_live | gsk | r8 ) _ [A-Za-z0-9]{20,}
    | (?<![\w-]) (?: sk- | glpat- | xox[abprs]- | github_pat_ | wandb_v1_ | pypi-Ag | AIza ) [\w-]{20,}
    | \b A[KS]IA [A-Z0-9]{16} \b
    | \b eyJ [\w-]{8,} \. [\w-]+ \. [\w-]*
    | \b (?=\d*[a-f]) [0-9a-f]{32,} \b
    | ^ [A-Za-z0-9+/]{64,} =* $
    """,
    re.VERBOSE | re.MULTILINE,
)
"""Passwords and tokens in URLs and headers, well-known services' keys, a JWT, long hex, and a line of a PEM key."""

_LONG_WORD = re.compile(r"[A-Za-z0-9]{24,}")

_LEAST_NUMBERS = 4
"""A long word with this many numbers in it is random. `Wav2Vec2ForSequenceClassification` has two."""

_RANDOM_VALUE = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{12,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")
"""A UUID, or letters and digits with no break. The parts of `layers.0.self_attn` or `conv2d_weight` are shorter."""

_PLAIN_TOKEN = re.compile(r"[\w.:+/=-]{16,}", re.ASCII)
"""Too long for a token of a vocabulary, and without the brackets of a special one."""


def masked(source: str) -> str:
    """Replace each credential in `source` by `MASK`. It may be any stretch of lines, and keeps their number."""
    source = _STRING_OR_COMMENT.sub(_masked_by_name, source)
    source = _SHAPES.sub(_masked_by_shape, source)
    return _LONG_WORD.sub(_masked_if_random, source)


def _masked_by_name(match: re.Match[str]) -> str:
    """Mask a whole string if the code before it calls it a credential, and otherwise what it names itself."""
    code_before = match.string[max(0, match.start() - _LOOK_BACK) : match.start()]
    if match["value"] and _is_credential(match["value"], code_before):
        return match["quote"] + MASK + match["quote"]
    if match["value"] is None:
        comment = _STRING.sub(_masked_by_name, match[0])  # it may be code that was commented out
        return _NAMED_IN_TEXT.sub(_masked_by_shape, comment)
    return match["quote"] + _NAMED_IN_TEXT.sub(_masked_by_shape, match["value"]) + match["quote"]


def _is_credential(value: str, code_before: str) -> bool:
    if _SIGNING_IN.search(code_before):
        return True
    namings = (naming.search(code_before) for naming in _NAMINGS)
    return any(_is_credential_under(naming["name"], value) for naming in namings if naming)


def _is_credential_under(name: str, value: str) -> bool:
    if _IS_SECRET_NAME.search(name):
        return True
    if name.lower().endswith("token") and _PLAIN_TOKEN.fullmatch(value):
        return True
    return bool(_IS_EVERYDAY_NAME.search(name) and _RANDOM_VALUE.search(value))


def _masked_by_shape(match: re.Match[str]) -> str:
    """Keep what a group has matched, which only introduces the credential."""
    return "".join(filter(None, match.groups())) + MASK


def _masked_if_random(word: re.Match[str]) -> str:
    if len(re.findall(r"\d+", word[0])) >= _LEAST_NUMBERS:
        return MASK
    return word[0]
