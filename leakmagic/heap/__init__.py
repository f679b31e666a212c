"""Reads objects without running their code. Everything that inspects the heap goes through here."""
