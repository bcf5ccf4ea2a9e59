"""A slice of `tests/benchmarks/verdicts/accept_django.py`: the real commands, on a schema that Django makes."""

from tests.benchmarks.verdicts.accept_django import CASES, run
from tests.support.databases.postgres import postgres  # noqa: F401

SLICE = ("voucher-new-customer", "ticket")


def test_no_wrong_variant_passes_a_draft_and_no_reworded_one_fails(tmp_path, postgres):  # noqa: F811
    outcomes = run(tmp_path, postgres.url, [each for each in CASES if each.name in SLICE])
    assert [(each.wrong["status"], each.reworded["status"], each.warnings) for each in outcomes] == [
        ("fail", "pass", [])
    ] * len(SLICE)
    voucher = (tmp_path / "tasks/voucher-new-customer.yaml").read_text()
    assert "customer_id: {row: {accept_shop_customer: {email: new@example.com}}}" in voucher
    assert 'expires_on: {from_now: "90d"}' in voucher
