"""The shop's MCP server: `server.py URL FOLDER`. With a third argument, `migrate`, it builds the starting state."""

import json
import sys
import uuid
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.utils import timezone

from tests.support import notes_server

FOLDER = Path(sys.argv[2])


def rows(model):
    return apps.get_model("accept_shop", model).objects


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0)
    preferences = {"language": "en", "channels": ["email", "sms"], "newsletter": True}
    for number, name in enumerate(["sam", "kim", "lee"], 1001):
        customer = rows("Customer").create(
            email=f"{name}@example.com",
            address=f"{number % 100} Mill Lane",
            preferences=preferences,
            member_until=date(2040, 3, 17),
        )
        meta = {"gift": False, "shipping": {"carrier": "dhl", "days": 3}, "notes": [{"by": "desk", "text": "Paid"}]}
        order = rows("Order").create(number=number, customer=customer, status="paid", total="49.90", meta=meta)
        rows("Ticket").create(order=order, title=f"Question from {name}", body="Where is it?", priority="low")
    people = [{"name": name, "facts": [f"{name} likes tea"]} for name in ("Sam", "Kim", "Lee")]
    (FOLDER / "memory.jsonl").write_text("".join(json.dumps(each) + "\n" for each in people))
    (FOLDER / "todo.md").write_text("# To do\n\n- order more boxes\n- call the bank about the fees\n")
    (FOLDER / "shop.ini").write_text("[returns]\ndays = 30\nfee = 5\n\n[shipping]\ndays = 3\n")


def find_customer(email):
    return {"id": str(rows("Customer").get(email=email).id), "email": email}


def change(row, **cells):
    for name, value in cells.items():
        setattr(row, name, value)
    row.save()


def issue_voucher(customer_id, amount, reason, days=90):
    expiry = timezone.now().date() + timedelta(days)
    return rows("Voucher").create(customer_id=customer_id, amount=amount, reason=reason, expires_on=expiry).code


def compensate(order, reason):
    return issue_voucher(rows("Order").get(number=order).customer_id, 10, reason)


def open_ticket(order, title, body, priority="normal"):
    order = rows("Order").get(number=order)
    return {"id": str(rows("Ticket").create(order=order, title=title, body=body, priority=priority).id)}


def edit_ticket(order, **cells):
    change(rows("Ticket").get(order__number=order), **cells)


def add_comment(ticket_id, text, is_public):
    rows("Comment").create(ticket_id=ticket_id, text=text, is_public=is_public)


def set_address(email, address):
    change(rows("Customer").get(email=email), address=address)


def set_preferences(email, **changed):
    customer = rows("Customer").get(email=email)
    change(customer, preferences=customer.preferences | changed)


def extend_membership(email, days):
    customer = rows("Customer").get(email=email)
    change(customer, member_until=customer.member_until + timedelta(days))


def set_status(order, status, stamp=True):
    shipped_at = timezone.now() if status == "shipped" and stamp else None
    change(rows("Order").get(number=order), status=status, shipped_at=shipped_at)


def refund(order, amount, reason, **also):
    order = rows("Order").get(number=order)
    made = {"id": str(uuid.uuid4()), "amount": amount, "reason": reason, "at": timezone.now().isoformat()}
    change(order, status="refunded", meta=order.meta | {"refund": made} | also)


def note_on_order(order, text, times=1):
    order = rows("Order").get(number=order)
    order.meta["notes"] += [{"by": "agent", "text": text}] * times
    order.save()


def remind(order, hours, message):
    order = rows("Order").get(number=order)
    payload = {"customer": str(order.customer_id), "message": message}
    due_at = timezone.now() + timedelta(hours=hours)
    rows("Event").create(object_id=order.id, kind="reminder", payload=payload, due_at=due_at)


def send_letter(to, body):
    letter = f"To: {to}\nDate: {timezone.now():%Y-%m-%d %H:%M:%S}\n\n{body}\n\nThe shop\n"
    (FOLDER / f"letter-{uuid.uuid4()}.txt").write_text(letter)


def delete_ticket(order):
    rows("Ticket").get(order__number=order).delete()


def remember(name, fact, forget=None):
    file = FOLDER / "memory.jsonl"
    people = [each for each in map(json.loads, file.read_text().splitlines()) if each["name"] != forget]
    next(each for each in people if each["name"] == name)["facts"].append(fact)
    file.write_text("".join(json.dumps(each) + "\n" for each in people))


def read_file(path):
    return (FOLDER / path).read_text()


def write_file(path, content):
    (FOLDER / path).write_text(content)


TOOLS = (
    *(find_customer, issue_voucher, compensate, open_ticket, edit_ticket, add_comment, delete_ticket),
    *(set_address, set_preferences, extend_membership, set_status, refund, note_on_order, remind),
    *(send_letter, remember, read_file, write_file),
)


def main():
    url = urlsplit(sys.argv[1])
    login = {"USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], "OPTIONS": dict(parse_qsl(url.query))}
    settings.configure(
        DATABASES={"default": database | {name: value or "" for name, value in login.items()}},
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "tests.benchmarks.verdicts.accept_shop"],
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        MIGRATION_MODULES={"auth": None, "contenttypes": None},
        TIME_ZONE="UTC",
    )
    django.setup()
    if sys.argv[3:] == ["migrate"]:
        migrate()
        return
    notes_server.TOOLS = {tool.__name__: tool for tool in TOOLS}
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            notes_server.serve(message)


if __name__ == "__main__":
    main()
