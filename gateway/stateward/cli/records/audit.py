"""`stateward audit`."""

from datetime import datetime
from pathlib import Path

import click

from stateward.cli.options import Location, Time, row_key, with_location
from stateward.cli.output import write_json


@click.command()
@click.argument("bundle", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--table", metavar="T", help="A table, or STORE.TABLE.")
@click.option(
    "--key", multiple=True, callback=row_key, metavar="COLUMN=VALUE", help="A row. For a composite key: a=1,b=2."
)
@click.option("--tool", metavar="T", help="A tool, or SERVER.TOOL.")
@click.option("--agent", metavar="A", help="An agent's name.")
@click.option("--subject", metavar="S", help="For whom the agent acted.")
@click.option("--calls", is_flag=True, help="List every call too, also reads.")
@click.option("--mentions", metavar="VALUE", help="Calls and changes with this value in arguments, results or rows.")
@click.option("--since", type=Time(), help="A date, an ISO time (UTC unless it says), or an age such as 30d.")
@click.option("--until", type=Time(end_of_day=True), help="The same. A date includes that whole day.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the newest N.")
@click.option("--reindex", is_flag=True, help="First build the index again from the records.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with whole rows and arguments.")
@with_location
def command(
    location: Location,
    bundle: Path | None,
    table: str | None,
    key: dict[str, str],
    tool: str | None,
    agent: str | None,
    subject: str | None,
    calls: bool,
    mentions: str | None,
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
    reindex: bool,
    as_json: bool,
) -> None:
    """Who changed or read what, when, for whom and by which call.

    Lists each write that matches every filter, the newest first, also those that were later undone. With --tool,
    its calls that changed no row are listed too. It searches the home, or a BUNDLE that `export` wrote.
    """
    from stateward.record.index.audit import Query
    from stateward.record.index.bundles import audit_bundle

    if since and until and since > until:
        raise click.UsageError("--since is later than --until")
    if mentions is not None and not mentions.strip():
        raise click.UsageError("--mentions needs a value")
    query = Query(table, key, tool, agent, subject, since, until, calls, mentions and mentions.strip())
    if bundle is not None:
        audit = audit_bundle(bundle, query, limit=limit)
    else:
        with location.index() as index:
            index.refresh(rebuild=reindex)
            audit = index.audit(query, limit=limit)
    if as_json:
        write_json("-", audit)
        if not audit.intact:
            verify = "stateward verify BUNDLE" if bundle else "stateward verify"
            click.echo(f"warning: the records are damaged; run `{verify}`", err=True)
    else:
        from stateward.report.terminal.audit import print_audit
        from stateward.report.terminal.console import make_console

        print_audit(make_console(), audit, query, bundle or location.home_folder, is_bundle=bundle is not None)
