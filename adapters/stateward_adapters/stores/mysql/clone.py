"""`isolation: clone`: a private template of the source, and a copy of it for each trial.

MySQL has nowhere to mark a database as it is made, so the mark is in the name, which ends in a digest of its own
beginning: no crash leaves a copy unmarked, and nobody comes by such a name by chance. The name also holds its creator's
id, and while the creator runs it holds a lock on that id, which any machine can see.
"""

import contextlib
import logging
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pymysql

from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.locks import short_name
from stateward_adapters.stores.mirror import baseline_digest, recipe_digest
from stateward_adapters.stores.mysql.accounts import Accounts
from stateward_adapters.stores.mysql.capture import Diff, refresh
from stateward_adapters.stores.mysql.catalog.objects import (
    EXTERNAL_ENGINES,
    Catalog,
    Layout,
    empty_catalog,
    read_catalog,
    read_options,
)
from stateward_adapters.stores.mysql.diagnosis import for_clone, for_confinement, raise_problems
from stateward_adapters.stores.mysql.image import Image, content_sum
from stateward_adapters.stores.mysql.parsing import other_databases
from stateward_adapters.stores.mysql.restore import building
from stateward_adapters.stores.mysql.restore.restorer import Restorer
from stateward_adapters.stores.mysql.server import LOCK_ERRORS, Connection, Server, identifier, suppress_codes
from stateward_adapters.stores.mysql.session import DatabaseSession
from stateward_adapters.stores.mysql.suite_sql import run_script
from stateward_adapters.stores.mysql.template import Builder, retargeted_catalog, with_read_only_views
from stateward_adapters.stores.mysql.usage import Usage
from stateward_adapters.stores.protocol import StoreSpec
from stateward_adapters.stores.server.store import OwnDatabases
from stateward_checks.model.evidence import Change
from stateward_checks.model.schema import Table
from stateward_checks.model.task import Sql
from stateward_checks.model.values import Row

_READ_ONLY = "READ ONLY = 1"

logger = logging.getLogger(__name__)


def _marked(stem: str) -> str:
    return f"{stem}_{short_name(f'a copy made by Stateward: {stem}')[:8]}"


def drop_copy(connection: Connection, name: str) -> None:
    if not connection.is_mariadb and read_options(connection, name).endswith(_READ_ONLY):
        connection.execute(f"ALTER DATABASE {name} READ ONLY = 0")
    connection.execute(f"DROP DATABASE IF EXISTS {name}")


class Databases(OwnDatabases[Connection]):
    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server
        self._prefix = f"stateward_{short_name(server.database)[:8]}"
        self._creator_id = f"{self._prefix}_{secrets.token_hex(4)}"
        self._lock = threading.Lock()

    def create(self, connection: Connection, options: str) -> str:
        """Create a database, and make it the connection's default."""
        with self._lock:
            self._hold_liveness_lock()
            name = _marked(f"{self._creator_id}_{next(self._numbers)}")
            self._created.add(name)
        connection.execute(f"CREATE DATABASE {name} {options.removesuffix(_READ_ONLY)}")
        connection.execute(f"USE {name}")
        return name

    def abandoned(self, connection: Connection) -> list[str]:
        """List the copies of this source whose creators have exited."""
        pattern = re.compile(rf"(?P<stem>(?P<creator>{self._prefix}_[0-9a-f]{{8}})_\d+)_[0-9a-f]{{8}}")
        return [
            name
            for (name,) in connection.texts("SHOW DATABASES")
            if (parts := pattern.fullmatch(name))
            and name == _marked(parts["stem"])
            and connection.text(f"SELECT IS_FREE_LOCK('{parts['creator']}')") == "1"
        ]

    def _drop(self, name: str) -> None:
        """Drop a database. This fails while another connection has a transaction open there."""
        with contextlib.closing(self._server.connect(None)) as connection:
            drop_copy(connection, name)

    def _hold_liveness_lock(self) -> None:
        if self._liveness:
            with contextlib.suppress(pymysql.Error):
                self._liveness.execute("DO 0")
                return
            self._liveness.close()
        self._liveness = self._server.connect(None)
        self._liveness.execute(f"DO GET_LOCK('{self._creator_id}', 1)")


class Copies:
    def __init__(self, server: Server, spec: StoreSpec, scratch: Path, accounts: Accounts) -> None:
        self.server, self.spec, self.scratch, self.accounts = server, spec, scratch, accounts
        self.recipe: str | None = None
        self._databases = Databases(server)
        self._template = ""
        self._baseline: Image | None = None
        self._structure = empty_catalog()
        """The template's catalog, with the excluded tables, which a copy has empty."""
        self._is_verified = False

    def prepare(self) -> str:
        """Build the template. Rows pass through an image: only a plain SELECT reads from one snapshot."""
        server, source = self.server, self.server.database
        with server.wrap_errors("copy the database"), contextlib.closing(server.connect(source)) as connection:
            self._baseline = image = Image.create(self.scratch, exclude=self.spec.exclude)
            refresh(connection, source, image)
            raise_problems(
                server, for_clone(connection, source, image.catalog, foreign_writes=self.spec.foreign_writes)
            )
            structure = self._read_structure(connection, source, image.catalog)
            self._template = self._databases.create(connection, image.catalog.options)
            builder = Builder(server, connection)
            structure = retargeted_catalog(builder.with_exact_tables(structure, source), source, self._template)
            builder.build(
                structure,
                image.sums,
                lambda layout: building.insert_rows(connection, layout, image.packed("kept", layout.table.name)),
            )
            builder.verify(structure, image.sums, self._template)
            if self.spec.setup:
                outline = sorted(image.catalog.definitions().items()), sorted(image.sums.items())
                self.recipe = recipe_digest(outline, self.spec.setup)
            for script in self.spec.setup:
                run_script(server, self._template, script)
            for _, event, *_ in connection.texts("SHOW EVENTS"):
                connection.execute(f"DROP EVENT {identifier(event)}")
            refresh(connection, self._template, image)
            image.forget_replaced()
            structure = self._read_structure(connection, self._template, image.catalog)
            self._structure = builder.with_exact_tables(structure, self._template)
            with_declarations(image.catalog.tables(), self.spec)
            return digest_of(image, self._template)

    def open(self) -> "CopySession":
        baseline = self._baseline
        if baseline is None:
            raise self.server.error("a copy was asked for before the store was prepared")
        with self.server.wrap_errors("make a copy"), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(contextlib.closing(self.server.connect(None)))
            name = self._databases.create(connection, baseline.catalog.options)
            on_failure.callback(self.drop, name)

            def fill(layout: Layout) -> None:
                table, columns = layout.table.name, layout.written_columns
                rows = f"SELECT {columns} FROM {identifier(self._template, table)}"
                connection.execute(f"INSERT INTO {identifier(table)} ({columns}) {rows}")

            builder, structure = (
                Builder(self.server, connection),
                retargeted_catalog(self._structure, self._template, name),
            )
            builder.build(structure, baseline.sums, fill)
            if not self._is_verified:  # Every copy is built in the same way.
                builder.verify(structure, baseline.sums, name)
                self._is_verified = True
            image = Image.create(self.scratch, like=baseline.file)
            on_failure.pop_all()
        return CopySession(self, name, connection, image)

    def close(self) -> None:
        if self._baseline:
            self._baseline.discard()
            self._baseline = None
        with self.server.wrap_errors("drop its copies, which `stateward clean` can do later"):
            self._databases.close()

    def drop(self, name: str) -> None:
        with suppress_codes(LOCK_ERRORS):
            self._databases.drop(name)
            return
        logger.warning("an open transaction keeps a copy from being dropped for now", extra={"database": name})

    def _read_structure(self, connection: Connection, database: str, watched: Catalog) -> Catalog:
        """Return what a copy of the database is built from. Unless the suite allows it, none of it writes elsewhere."""
        catalog = read_catalog(connection, database, empty_catalog()) if watched.excluded else watched
        if self.spec.foreign_writes:
            return catalog
        external = {each.name for each in catalog.objects if each.engine in EXTERNAL_ENGINES}
        catalog = catalog.without(external.intersection(watched.excluded))
        raise_problems(self.server, for_confinement(connection, self.server.database, catalog, database))
        return with_read_only_views(catalog, other_databases(connection, self.server.database, database))


class CopySession(DatabaseSession):
    def __init__(self, copies: Copies, database: str, connection: Connection, image: Image) -> None:
        super().__init__(copies.server, copies.spec, copies.scratch, database, copies.accounts)
        self._copies, self._connection, self._image = copies, connection, image
        self._mark: Image | None = None
        self._usage = Usage(copies.server, database)

    def was_read(self) -> bool | None:
        with self._server.wrap_errors("check who used the copy"):
            return self._usage.has_grown(self._connection_and_image()[0])

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        yield from super().capture(final=final)
        if not final:
            with self._server.wrap_errors("check who used the copy"):
                self._usage.after_own_read(self._connection_and_image()[0])

    def query(self, sql: str, *, timeout: float, max_rows: int) -> Sequence[Row]:
        self._note_own_use()
        return super().query(sql, timeout=timeout, max_rows=max_rows)

    def mark(self) -> None:
        with self._server.wrap_errors("read the starting state"):
            connection, image = self._connection_and_image()
            self._mark = Image.create(self._scratch, like=image.file)
            refresh(connection, self._database, self._mark, thorough=True)

    def reset(self) -> bool:
        mark, (connection, image) = self._mark, self._connection_and_image()
        if mark is None or self._spec.exclude or image.catalog.definitions() != mark.catalog.definitions():
            return False
        self._require_resettable(mark.catalog)
        server = Server(replace(self._spec, url=self.address["url"]))
        with server.wrap_errors("undo a copy's changes"), contextlib.ExitStack() as cleanup:
            if mark.catalog.layouts:
                # This fails while a transaction is open, which would go on reading the ended trial's rows.
                connection.execute(
                    "LOCK TABLES " + ", ".join(f"{identifier(each)} WRITE" for each in mark.catalog.layouts)
                )
                connection.execute("UNLOCK TABLES")

            def discard_later(diff: Diff) -> None:
                cleanup.callback(diff.image.discard)

            if Restorer(server, connection, mark, self._scratch).run(discard_later):
                return False
            self._restart_from(mark.file)
            return True

    def hold(self, *, graded: bool) -> None:
        self._graded = graded

    def close(self) -> None:
        watch, self._account_watch = self._account_watch, None
        if watch and self._connection and self._graded:
            with contextlib.suppress(pymysql.Error):
                watch.drop_created(self._connection)
            for label in watch.changed():
                logger.warning("`%s` was not restored", label, extra={"store": self._spec.name})
        self._release()
        mark, self._mark = self._mark, None
        if mark:
            mark.discard()
        with self._server.wrap_errors("drop a copy"):
            self._copies.drop(self._database)

    def _run_script(self, script: Sql) -> None:
        self._note_own_use()
        super()._run_script(script)

    def _connection_and_image(self) -> tuple[Connection, Image]:
        self._note_own_use()
        return super()._connection_and_image()

    def _note_own_use(self) -> None:
        if self._connection:
            with self._server.wrap_errors("check who used the copy"):
                self._usage.before_own_read(self._connection)

    def _require_resettable(self, catalog: Catalog) -> None:
        """A reset would revert what others wrote to an external table, and leave a trial's rows in a history."""
        for table in catalog.of_kind("TABLE"):
            if table.engine in EXTERNAL_ENGINES or table.has_history:
                kept = "a history" if table.has_history else f"its rows elsewhere ({table.engine})"
                raise self._server.error(f"the table `{table.name}` keeps {kept}, so a copy cannot be reset in place")


def digest_of(image: Image, database: str) -> str:
    """Return a digest of the content that does not depend on the database's name."""
    catalog = retargeted_catalog(image.catalog, database, "database")
    tables: list[tuple[Table, Iterable[Row]]] = [(Table("", ()), [catalog.definitions()])]
    for name, layout in catalog.layouts.items():
        tables.append((layout.table, [{"rows": content_sum(image.packed("kept", name))}]))
    return baseline_digest(tables)
