"""`fulmen verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli.options import AsJson, Features, open_project, split_features
from fulmen.cli.output import count, say, say_json, say_table, working
from fulmen.platform.utc_text import utc_text

if TYPE_CHECKING:
    from fulmen.jobs.verify import VerifyReport
    from fulmen.jobs.verify.report import Example, FeatureReport

_MOST_FEATURES_SHOWN = 30


def _time(what: str) -> object:
    return typer.Option(metavar="TIME", help=f"{what}: ISO text, or a length before now such as 7d.")


def verify(
    ctx: typer.Context,
    since: Annotated[str | None, _time("The first request time to replay")] = None,
    until: Annotated[str | None, _time("The end of that period")] = None,
    baseline_since: Annotated[str | None, _time("The start of a period to measure drift against")] = None,
    baseline_until: Annotated[str | None, _time("Its end")] = None,
    features: Features = None,
    as_json: AsJson = False,
) -> None:
    """Replay logged requests through backfill, and exit 1 if a value differs for any cause but late rows."""
    with working("Replaying logged requests"):
        report = open_project(ctx).verify(
            since, until, split_features(features), baseline_since=baseline_since, baseline_until=baseline_until
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _describe(report)
    raise typer.Exit(1 if report.mismatched else 0)


def _describe(report: "VerifyReport") -> None:
    ranked = sorted(report.features.items(), key=lambda item: _urgency(item[1]), reverse=True)
    shown = ranked[:_MOST_FEATURES_SHOWN]
    rows = [("feature", "values", "mismatches", "late", "unverifiable", "null", "not ready", "drift")]
    for name, one in shown:
        counts = (f"{number:,}" for number in (one.values, one.mismatches, one.late, one.unverifiable))
        rates = _rate(one.null_rate, one.baseline_null_rate), _rate(one.failure_rate, one.baseline_failure_rate)
        rows.append((name, *counts, *rates, "" if one.drift is None else f"{one.drift:.2f}"))  # type: ignore[arg-type]
    say_table(row if report.baseline_requests else row[:-1] for row in rows)
    if len(ranked) > len(shown):
        say(f"And {len(ranked) - len(shown):,} more, with less to report. --json lists all.")
    for name, one in shown:
        for example in one.examples:
            say(f"Mismatch in {name}: {_spelled(example)}", "red")
        for example in one.late_examples[:1]:
            say(f"Late rows changed {name}: {_spelled(example)}")
    for cause, requests in report.causes.most_common(_MOST_FEATURES_SHOWN):
        say(f"Not ready in {count(requests, 'request')}: {cause}")
    for why, requests in report.skipped.items():
        say(f"Skipped {count(requests, 'request')}. {why}", "yellow")
    verdict = f"{count(len(report.mismatched), 'feature')} mismatched" if report.mismatched else "no mismatch"
    say(f"Replayed {count(report.requests, 'request')}: {verdict}.", "red" if report.mismatched else "green")


def _urgency(feature: "FeatureReport") -> tuple[float, ...]:
    return feature.mismatches, feature.failure_rate, feature.late, feature.drift or 0


def _rate(rate: float, baseline: float | None) -> str:
    return f"{rate:.1%}" if baseline is None else f"{rate:.1%} (was {baseline:.1%})"


def _spelled(example: "Example") -> str:
    fields = " ".join(f"{name}={value!r:.60}" for name, value in example.fields.items())
    both = f"served {example.served!r:.200}, backfilled {example.backfilled!r:.200}"
    return f"{fields} at {utc_text(example.at)}, release {example.release}: {both}".lstrip()
