"""Experts, linears and attention, as trainer and engine both compute them."""
