"""Agents that were written for OpenAI's API, and the endpoint through which they reach the policy."""
