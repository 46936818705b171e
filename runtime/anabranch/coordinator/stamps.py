"""Provenance: who wrote a key, who last changed it, and which tags it has carried."""

from anabranch.model.records import Stamp

# A key that was retagged more often than this during one attempt counts as carrying another tag.
_RETAGS_KEPT = 8
_FORGOTTEN = "(an earlier tag)"
_INITIAL = Stamp(0, "")


def restamp(write: Stamp, was: Stamp | None, tag: str | None, equal: bool) -> Stamp:
    """The stamp for a write that repeats the value, or where tags are in play."""
    was = was or _INITIAL
    stamp = Stamp(write.revision, write.branch, tag, write.span, write.lane, None, was.retags)
    if equal:
        stamp.changer = changer(was)
    if tag != was.tag:
        stamp.retags = ((write.revision, was.tag), *was.retags)
        if len(stamp.retags) > _RETAGS_KEPT:
            *newer, (until, _) = stamp.retags[:_RETAGS_KEPT]
            stamp.retags = (*newer, (until, _FORGOTTEN))
    return stamp


def changer(stamp: Stamp) -> Stamp:
    return stamp.changer or stamp


def tag_at(stamp: Stamp, revision: int) -> str | None:
    tag = stamp.tag
    for until, earlier in stamp.retags:
        if until > revision:
            tag = earlier
    return tag
