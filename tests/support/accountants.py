"""Opacus's accountant, as a second opinion."""

from opacus.accountants import PRVAccountant


def second_opinion(*events):
    """The ε of Gaussian events at δ = 1e-5, by the PRV accountant, which shares no code with ours."""
    accountant = PRVAccountant()
    accountant.history = [(event.noise_multiplier, event.sample_rate, event.count) for event in events]
    return accountant.get_epsilon(1e-5)
