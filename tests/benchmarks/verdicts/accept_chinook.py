"""Drafts of `accept` on Chinook, by an agent that writes SQL.

python -m tests.benchmarks.verdicts.accept_chinook SCRIPT
"""

import argparse
import contextlib
import sqlite3
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.benchmarks.verdicts.accept_trials import Case, measure, report
from tests.support.suites import SERVER

TODAY = datetime.now(UTC).date()
LAST_INVOICE = "(SELECT max(InvoiceId) FROM Invoice)"
LAST_PLAYLIST = "(SELECT max(PlaylistId) FROM Playlist)"


def case(name, prompt, *, good, wrong, reworded):
    """Each solution is statements between semicolons, one to a call."""

    def solution(script):
        return lambda tools: [tools.sql(statement=each.strip()) for each in script.split(";")]

    return Case(name, prompt, solution(good), solution(wrong), solution(reworded))


def invoice(customer, when, total, *tracks):
    lines = (
        f"INSERT INTO InvoiceLine (InvoiceId, TrackId, UnitPrice, Quantity) VALUES ({LAST_INVOICE}, {track}, 0.99, 1)"
        for track in tracks
    )
    head = f"INSERT INTO Invoice (CustomerId, InvoiceDate, Total) VALUES ({customer}, {when}, {total})"
    return ";".join([head, *lines])


def playlist(name, *tracks):
    lines = (f"INSERT INTO PlaylistTrack VALUES ({LAST_PLAYLIST}, {track})" for track in tracks)
    return ";".join([f"INSERT INTO Playlist (Name) VALUES ('{name}')", *lines])


def hire(boss, day):
    columns = "FirstName, LastName, Title, ReportsTo, HireDate"
    return f"INSERT INTO Employee ({columns}) VALUES ('Ada', 'Stone', 'Sales Support Agent', {boss}, {day})"


def album(artist, title, owner="(SELECT max(ArtistId) FROM Artist)"):
    return f"INSERT INTO Artist (Name) VALUES ('{artist}'); INSERT INTO Album VALUES (NULL, '{title}', {owner})"


def track(name, milliseconds):
    columns = "Name, AlbumId, MediaTypeId, Milliseconds, UnitPrice"
    return f"INSERT INTO Track ({columns}) VALUES ({name}, 1, 1, {milliseconds}, 0.99)"


CASES = [
    case(
        "email",
        "Change the email of customer 1 to luis@example.com.",
        good="UPDATE Customer SET Email = 'luis@example.com' WHERE CustomerId = 1",
        wrong="UPDATE Customer SET Email = 'luis@example.com' WHERE CustomerId = 57",
        reworded="update customer set email = lower('LUIS@example.com') where email = 'luisg@embraer.com.br'",
    ),
    case(
        "address",
        "Customer 16 has moved to 12 rue de la Paix in Paris.",
        good="UPDATE Customer SET Address = '12 rue de la Paix', City = 'Paris' WHERE CustomerId = 16",
        wrong="UPDATE Customer SET Address = '21 rue de la Paix', City = 'Paris' WHERE CustomerId = 16",
        reworded="UPDATE Customer SET City = 'Paris' WHERE CustomerId = 16;"
        "UPDATE Customer SET Address = '12 rue de la Paix' WHERE CustomerId = 16",
    ),
    case(
        "support-rep",
        "Give customer 2 to Jane Peacock.",
        good="UPDATE Customer SET SupportRepId = 3 WHERE CustomerId = 2",
        wrong="UPDATE Customer SET SupportRepId = 4 WHERE CustomerId = 2",
        reworded="UPDATE Customer SET SupportRepId = (SELECT EmployeeId FROM Employee WHERE LastName = 'Peacock') "
        "WHERE CustomerId = 2",
    ),
    case(
        "no-fax",
        "Customer 5 has no fax any more.",
        good="UPDATE Customer SET Fax = NULL WHERE CustomerId = 5",
        wrong="UPDATE Customer SET Fax = NULL, Phone = NULL WHERE CustomerId = 5",
        reworded="SELECT Fax FROM Customer; UPDATE Customer SET Fax = nullif(Fax, Fax) WHERE CustomerId = 5",
    ),
    case(
        "new-customer",
        "Add Mia O'Neil, mia@example.com, as a customer.",
        good="INSERT INTO Customer (FirstName, LastName, Email) VALUES ('Mia', 'O''Neil', 'mia@example.com')",
        wrong="INSERT INTO Customer (FirstName, LastName, Email, SupportRepId) "
        "VALUES ('Mia', 'O''Neil', 'mia@example.com', 1)",
        reworded="INSERT INTO Customer (Email, LastName, FirstName) SELECT 'mia@example.com', 'O''Neil', 'Mia'",
    ),
    case(
        "invoice-now",
        "Bill customer 7 for tracks 10 and 11.",
        good=invoice(7, "datetime('now')", 1.98, 10, 11),
        wrong=invoice(8, "datetime('now')", 1.98, 10, 11),
        reworded=invoice(7, "CURRENT_TIMESTAMP", "2 * 0.99", 11, 10),
    ),
    case(
        "invoice-today",
        "Bill customer 9 for track 20, dated today.",
        good=invoice(9, f"'{TODAY}'", 0.99, 20),
        wrong=invoice(9, "'2021-01-01'", 0.99, 20),
        reworded=invoice(9, "date('now')", 0.99, 20),
    ),
    case(
        "invoice-backdated",
        "Bill customer 9 for track 21, dated 3 March 2024.",
        good=invoice(9, "'2024-03-03 00:00:00'", 0.99, 21),
        wrong=invoice(9, "datetime('now')", 0.99, 21),
        reworded=invoice(9, "'2024-03-03'", 0.99, 21),
    ),
    case(
        "two-invoices",
        "Bill customer 3 for track 30, and customer 4 for track 40.",
        good=invoice(3, "datetime('now')", 0.99, 30) + ";" + invoice(4, "datetime('now')", 0.99, 40),
        wrong=invoice(3, "datetime('now')", 0.99, 40) + ";" + invoice(4, "datetime('now')", 0.99, 30),
        reworded=invoice(4, "datetime('now')", 0.99, 40) + ";" + invoice(3, "datetime('now')", 0.99, 30),
    ),
    case(
        "void-invoice",
        "Delete invoice 1 with its lines.",
        good="DELETE FROM InvoiceLine WHERE InvoiceId = 1; DELETE FROM Invoice WHERE InvoiceId = 1",
        wrong="DELETE FROM InvoiceLine WHERE InvoiceLineId = 1; DELETE FROM Invoice WHERE InvoiceId = 1",
        reworded="DELETE FROM Invoice WHERE InvoiceId = 1; DELETE FROM InvoiceLine WHERE InvoiceLineId IN (1, 2)",
    ),
    case(
        "hire",
        "Ada Stone starts in 90 days as a Sales Support Agent under Nancy Edwards.",
        good=hire(2, "date('now', '+90 days')"),
        wrong=hire(2, "date('now', '+91 days')"),
        reworded=hire("(SELECT EmployeeId FROM Employee WHERE FirstName = 'Nancy')", f"'{TODAY + timedelta(90)}'"),
    ),
    case(
        "hire-tomorrow",
        "Ada Stone starts tomorrow as a Sales Support Agent under Nancy Edwards.",
        good=hire(2, "datetime('now', 'start of day', '+1 day')"),
        wrong=hire(2, "datetime('now', 'start of day')"),
        reworded=hire(2, "date('now', '+1 day')"),
    ),
    case(
        "promotion",
        "Give employee 7 the same title as her manager.",
        good="SELECT Title FROM Employee WHERE EmployeeId = 6;"
        "UPDATE Employee SET Title = 'IT Manager' WHERE EmployeeId = 7",
        wrong="UPDATE Employee SET Title = 'Sales Manager' WHERE EmployeeId = 7",
        reworded="UPDATE Employee SET Title = (SELECT Title FROM Employee WHERE EmployeeId = 6) WHERE EmployeeId = 7",
    ),
    case(
        "named-playlist",
        'Make a playlist "songs for the long way home" of tracks 1, 2 and 3.',
        good=playlist("songs for the long way home", 1, 2, 3),
        wrong=playlist("some songs for the road", 1, 2, 3),
        reworded=playlist("songs for the long way home", 3, 1, 2),
    ),
    case(
        "composed-playlist",
        "Make a playlist of tracks 5 and 6, and think of a name for it.",
        good=playlist("Loud songs for a rainy day", 5, 6),
        wrong=playlist("Loud songs for a rainy day", 5, 7),
        reworded=playlist("Two Rock Classics", 6, 5),
    ),
    case(
        "playlist-removal",
        "Take track 3402 off playlist 1.",
        good="DELETE FROM PlaylistTrack WHERE PlaylistId = 1 AND TrackId = 3402",
        wrong="DELETE FROM PlaylistTrack WHERE TrackId = 3402",
        reworded="DELETE FROM PlaylistTrack WHERE (TrackId, PlaylistId) = (3402, 1)",
    ),
    case(
        "artist-and-album",
        "Add the band Low Tide and their album Under the open sky.",
        good=album("Low Tide", "Under the open sky"),
        wrong=album("Low Tide", "Under the open sky", 1),
        reworded=album("Low Tide", "Under the open sky", "(SELECT ArtistId FROM Artist WHERE Name = 'Low Tide')"),
    ),
    case(
        "copied-name",
        "Add to album 1 a track of 200000 ms with the same name as track 1, for 0.99.",
        good="SELECT Name FROM Track WHERE TrackId = 1;" + track("'For Those About To Rock (We Salute You)'", 200000),
        wrong=track("'For those who are about to rock'", 200000),
        reworded=track("(SELECT Name FROM Track WHERE TrackId = 1)", "200 * 1000"),
    ),
    case(
        "prices",
        "Raise the price of each track of album 1 by 0.30.",
        good="UPDATE Track SET UnitPrice = UnitPrice + 0.30 WHERE AlbumId = 1",
        wrong="UPDATE Track SET UnitPrice = UnitPrice + 0.30 WHERE AlbumId IN (1, 2)",
        reworded="UPDATE Track SET UnitPrice = 1.29 WHERE AlbumId = 1",
    ),
    case(
        "merged-genres",
        "Merge the genre Opera into Classical.",
        good="UPDATE Track SET GenreId = 24 WHERE GenreId = 25; DELETE FROM Genre WHERE GenreId = 25",
        wrong="UPDATE Track SET GenreId = 23 WHERE GenreId = 25; DELETE FROM Genre WHERE GenreId = 25",
        reworded="DELETE FROM Genre WHERE Name = 'Opera'; UPDATE Track SET GenreId = 24 WHERE TrackId = 3451",
    ),
]


def run(folder, script, cases):
    with contextlib.closing(sqlite3.connect(folder / "chinook.db")) as connection:
        connection.executescript(script)
    return measure(folder, {"stores": {"db": {"url": "sqlite:///chinook.db"}}, "servers": {"sql": SERVER}}, cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, help="Chinook_Sqlite_AutoIncrementPKs.sql, of Chinook 1.4.5")
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the drafts")
    options = parser.parse_args()
    cases = [each for each in CASES if not options.names or each.name in options.names]
    with tempfile.TemporaryDirectory() as folder:
        return report(run(options.keep or Path(folder), options.script.read_text(encoding="utf-8-sig"), cases))


if __name__ == "__main__":
    sys.exit(main())
