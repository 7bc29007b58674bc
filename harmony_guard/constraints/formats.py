"""The values of `format` that are enforced. Any other is an annotation, as JSON Schema has it.

Where standards disagree these take the wide reading, since a redraw would give another value.
"""

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
    r"-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_LEAP}|{_LEAP}00)-02-29"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_FRACTION = r"(\.\d{1,20})?"
_TIME = rf"({_CLOCK}:[0-5]\d{_FRACTION}([Zz]|[+-]{_CLOCK})|23:59:60{_FRACTION}([Zz]|\+00:00))"

_N = r"\d{1,15}"
_SECONDS = f"{_N}{_FRACTION}S"
_PERIOD = f"T({_N}H({_N}M)?({_SECONDS})?|{_N}M({_SECONDS})?|{_SECONDS})"
_DURATION = f"P(({_N}Y({_N}M)?({_N}D)?|{_N}M({_N}D)?|{_N}D)({_PERIOD})?|{_PERIOD}|{_N}W)"

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"

_QUOTED = r'"([ !#-\[\]-~]|\\[ -~])*"'
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}:){{{least},{most}}}"


_IPV6 = "|".join(
    [
        f"{_groups(6, 6)}({_GROUP}:{_GROUP}|{_IPV4})",
        f"(:|{_groups(1, 7)}):",
        *(f"{_groups(n, n) if n else ':'}:{_groups(0, 6 - n)}{_GROUP}" for n in range(7)),
        *(f"{_groups(n, n) if n else ':'}:{_groups(0, 5 - n)}{_IPV4}" for n in range(6)),
    ]
)


def _uri_text(extra: str) -> str:
    return rf"([\w.~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_text(':')}*@)?(\[({_IPV6})\]|{_uri_text('')}*)(:\d{{0,5}})?"
_PATH = _uri_text(":@/") + "*"
_QUERY = rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}(/{_PATH})?|/?({_uri_text(':@')}{_PATH})?){_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"({_DATE})[Tt]{_TIME}",
        "duration": _DURATION,
        "email": rf"({_ATOM}(\.{_ATOM})*|{_QUOTED})@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
        "hostname": rf"(?=[ -~]{{1,253}}$){_LABEL}(\.{_LABEL})*",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "uri": _URI,
        "uuid": _uuid(_HEX, _HEX),
        **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
    }.items()
}
