"""The default search for a scalar function, which has no residuals."""

from gajax.methods.hybrid.portfolio.search import PortfolioSearch

__all__ = ["PortfolioSearch"]
