import hashlib
import secrets
import uuid

from django.contrib.postgres.search import SearchVector, SearchVectorField
from django.db import models
from django.utils.text import slugify
from simple_history.models import HistoricalRecords


class Base(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        abstract = True


class Customer(Base):
    email = models.EmailField(unique=True)
    address = models.CharField(max_length=200)
    preferences = models.JSONField(default=dict)
    member_until = models.DateField(null=True)
    history = HistoricalRecords()


class Order(Base):
    number = models.IntegerField(unique=True)
    customer = models.ForeignKey(Customer, models.CASCADE)
    status = models.CharField(max_length=20)
    total = models.DecimalField(max_digits=8, decimal_places=2)
    shipped_at = models.DateTimeField(null=True)
    meta = models.JSONField(default=dict)
    history = HistoricalRecords()


def voucher_code():
    return f"V-{secrets.token_hex(4).upper()}"


class Voucher(Base):
    code = models.CharField(max_length=20, default=voucher_code)
    customer = models.ForeignKey(Customer, models.CASCADE)
    amount = models.DecimalField(max_digits=8, decimal_places=2)
    reason = models.TextField()
    expires_on = models.DateField()
    history = HistoricalRecords()


class Ticket(Base):
    order = models.ForeignKey(Order, models.CASCADE)
    title = models.CharField(max_length=80)
    slug = models.SlugField(max_length=80)
    body = models.TextField()
    body_length = models.IntegerField()
    body_hash = models.CharField(max_length=64)
    priority = models.CharField(max_length=10)
    search = models.GeneratedField(
        expression=SearchVector("title", "body", config="english"), output_field=SearchVectorField(), db_persist=True
    )
    history = HistoricalRecords(excluded_fields=["search"])

    def save(self, *arguments, **options):
        self.slug, self.body_length = slugify(self.title), len(self.body)
        self.body_hash = hashlib.sha256(self.body.encode()).hexdigest()
        super().save(*arguments, **options)


class Comment(models.Model):
    ticket = models.ForeignKey(Ticket, models.CASCADE)
    text = models.TextField()
    is_public = models.BooleanField()
    created_at = models.DateTimeField(auto_now_add=True)


class Event(models.Model):
    """Points at any row, with no foreign key."""

    object_id = models.UUIDField()
    kind = models.CharField(max_length=20)
    payload = models.JSONField()
    due_at = models.DateTimeField(null=True)
