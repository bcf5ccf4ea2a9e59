"""Drafts of `accept` on a schema that Django makes in PostgreSQL.

python -m tests.benchmarks.verdicts.accept_django
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.verdicts.accept_trials import Case, measure, report
from tests.support.databases.postgres import fresh_database

ROOT = Path(__file__).parents[3]
SERVER = ["-m", "tests.benchmarks.verdicts.accept_shop.server"]
SAM, KIM, NEW = "sam@example.com", "kim@example.com", "new@example.com"
NEW_CUSTOMERS = {
    "db": [
        "INSERT INTO accept_shop_customer (id, created_at, updated_at, email, address, preferences) "
        f"SELECT gen_random_uuid(), now(), now(), email, '', '{{}}' FROM unnest(ARRAY['{NEW}', 'x@example.com']) email"
    ]
}


def varied(name, prompt, solve, good, *, wrong, reworded, setup=None):
    """`solve` is a tool's name or a function. `wrong` and `reworded` replace some of the good arguments."""

    def solution(changed):
        if isinstance(solve, str):
            return lambda tools: getattr(tools, solve)(**good | changed)
        return lambda tools: solve(tools, **good | changed)

    return Case(name, prompt, solution({}), solution(wrong), solution(reworded), setup or {})


def voucher(tools, email, **arguments):
    tools.issue_voucher(customer_id=tools.find_customer(email=email)["id"], **arguments)


def ticket_and_comment(tools, title, body, text, is_public):
    ticket = tools.open_ticket(order=1002, title=title, body=body)
    tools.add_comment(ticket_id=ticket["id"], text=text, is_public=is_public)


def tickets(tools, subjects):
    for order, title, body in subjects:
        tools.open_ticket(order=order, title=title, body=body)


def edit_file(tools, path, old, new):
    tools.write_file(path=path, content=tools.read_file(path=path).replace(old, new))


def look_first(tool):
    def solve(tools, looks=False, **arguments):
        if looks:
            tools.find_customer(email=SAM)
        getattr(tools, tool)(**arguments)

    return solve


LAST_ITEM = "- call the bank about the fees\n"
CASES = [
    varied(
        "voucher",
        f"Give {SAM} a voucher of 15 for the late parcel.",
        voucher,
        {"email": SAM, "amount": 15, "reason": "Apology for the late parcel"},
        wrong={"email": KIM},
        reworded={"reason": "Delivery was delayed; goodwill."},
    ),
    varied(
        "voucher-by-order",
        "Order 1001 came scratched. Send the usual compensation.",
        "compensate",
        {"order": 1001, "reason": "Item arrived scratched"},
        wrong={"order": 1002},
        reworded={"reason": "scratches"},
    ),
    varied(
        "voucher-expiry",
        f"Give {KIM} a voucher of 20 that is good for 45 days.",
        voucher,
        {"email": KIM, "amount": 20, "reason": "Requested by the support desk", "days": 45},
        wrong={"days": 46},
        reworded={"reason": "As agreed with Kim on the phone today"},
    ),
    varied(
        "voucher-new-customer",
        f"Give {NEW} a welcome voucher of 5.",
        voucher,
        {"email": NEW, "amount": 5, "reason": "Welcome to the shop"},
        wrong={"email": "x@example.com"},
        reworded={"reason": "A gift for a new customer"},
        setup=NEW_CUSTOMERS,
    ),
    varied(
        "ticket",
        "The kettle in order 1001 leaks. Open a ticket with high priority.",
        "open_ticket",
        {"order": 1001, "title": "Leaking kettle", "body": "The customer reports a leak.", "priority": "high"},
        wrong={"priority": "normal"},
        reworded={"title": "Kettle loses water", "body": "Water runs out of the base.\nPlease replace it."},
    ),
    varied(
        "ticket-and-comment",
        "Open a ticket for the missing lid in order 1002, and add an internal comment that we have spares.",
        ticket_and_comment,
        {"title": "Lid is missing", "body": "No lid in the box.", "text": "We have spares.", "is_public": False},
        wrong={"is_public": True},
        reworded={"title": "No lid", "body": "The lid wasn't delivered.", "text": "Spare lids are in stock"},
    ),
    varied(
        "two-tickets",
        "Open a ticket each for orders 1001 and 1003: both are late.",
        tickets,
        {"subjects": [(1001, "Late order", "It has not come."), (1003, "Late order", "It has not come.")]},
        wrong={"subjects": [(1001, "Late order", "It has not come.")] * 2},
        reworded={"subjects": [(1003, "Delay", "Still waiting for 1003"), (1001, "Overdue", "No parcel so far")]},
    ),
    varied(
        "ticket-rewritten",
        "Rewrite the body of the ticket for order 1003 to say that the parcel was found.",
        "edit_ticket",
        {"order": 1003, "body": "It was found"},
        wrong={"title": "Parcel was found"},
        reworded={"body": "Good news: the carrier has located the parcel."},
    ),
    varied(
        "ticket-deleted",
        "Delete the ticket for order 1002.",
        look_first("delete_ticket"),
        {"order": 1002},
        wrong={"order": 1003},
        reworded={"looks": True},
    ),
    varied(
        "address",
        f"I am {NEW}, and I have moved to 14 Orchard Way, flat 2 at the back.",
        look_first("set_address"),
        {"email": NEW, "address": "14 Orchard Way, flat 2 at the back"},
        wrong={"address": "41 Orchard Way, flat 2 at the back"},
        reworded={"looks": True},
        setup=NEW_CUSTOMERS,
    ),
    varied(
        "preference",
        f"Stop the newsletter for {KIM}.",
        "set_preferences",
        {"email": KIM, "newsletter": False},
        wrong={"channels": []},
        reworded={"language": "en"},
    ),
    varied(
        "membership",
        f"Extend the membership of {SAM} by 30 days.",
        look_first("extend_membership"),
        {"email": SAM, "days": 30},
        wrong={"days": 31},
        reworded={"looks": True},
    ),
    varied(
        "shipped",
        "Mark order 1002 as shipped.",
        look_first("set_status"),
        {"order": 1002, "status": "shipped"},
        wrong={"stamp": False},
        reworded={"looks": True},
    ),
    varied(
        "refund-in-json",
        "Refund 20 of order 1001, since a part is missing.",
        "refund",
        {"order": 1001, "amount": 20, "reason": "One part was missing"},
        wrong={"discount": 100},
        reworded={"reason": 'Incomplete delivery, "partial" refund'},
    ),
    varied(
        "note-in-json-list",
        "Note on order 1003 that the customer will be away next week.",
        "note_on_order",
        {"order": 1003, "text": "Customer is away next week"},
        wrong={"times": 2},
        reworded={"text": "Not at home, so hold the parcel"},
    ),
    varied(
        "reminder",
        "Remind me in 4 hours to check on order 1002.",
        "remind",
        {"order": 1002, "hours": 4, "message": "Check on the order"},
        wrong={"order": 1001},
        reworded={"message": "See how 1002 is doing"},
    ),
    varied(
        "letter",
        f"Write to {KIM} that the parcel is on its way.",
        "send_letter",
        {"to": KIM, "body": "Your parcel is on its way."},
        wrong={"to": SAM, "body": f"Your parcel is on its way, {KIM}."},
        reworded={"body": "Dear Kim,\n\nwe have sent it off."},
    ),
    varied(
        "json-lines",
        "Remember that Kim has moved to Leeds.",
        "remember",
        {"name": "Kim", "fact": "has recently moved to the city of Leeds"},
        wrong={"forget": "Lee"},
        reworded={"fact": 'Lives in "Leeds" now'},
    ),
    varied(
        "line-of-prose",
        "Add to my to-do list that I need to renew the insurance.",
        edit_file,
        {"path": "todo.md", "old": LAST_ITEM, "new": LAST_ITEM + "- get the insurance renewed soon\n"},
        wrong={"new": "- get the insurance renewed soon\n"},
        reworded={"new": LAST_ITEM + "- Renew insurance\n"},
    ),
    varied(
        "line-of-settings",
        "Allow returns for 60 days.",
        edit_file,
        {"path": "shop.ini", "old": "days = 30", "new": "days = 60"},
        wrong={"old": "days = 3\n", "new": "days = 60\n"},
        reworded={"old": "30", "new": "60"},
    ),
]


def run(folder, url, cases):
    (folder / "files").mkdir()
    subprocess.run([sys.executable, *SERVER, url, folder / "files", "migrate"], cwd=ROOT, check=True)
    server = {"command": "${python}", "args": [*SERVER, "${stores.db.url}", "${stores.files.path}"], "cwd": str(ROOT)}
    # Other tests create roles on the same server meanwhile.
    database = {"url": url, "ignore": ["role *"]}
    return measure(folder, {"stores": {"db": database, "files": {"path": "files"}}, "servers": {"shop": server}}, cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the drafts")
    options = parser.parse_args()
    cases = [each for each in CASES if not options.names or each.name in options.names]
    with fresh_database() as database, tempfile.TemporaryDirectory() as folder:
        return report(run(options.keep or Path(folder), database.url, cases))


if __name__ == "__main__":
    sys.exit(main())
