"""Opacus's accountant, as a second opinion."""

from opacus.accountants import PRVAccountant


def second_opinion(*events):
    accountant = PRVAccountant()
    accountant.history = [(e.noise_multiplier, e.sample_rate, e.count) for e in events]
    return accountant.get_epsilon(1e-5)
