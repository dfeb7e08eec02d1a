"""Translates PEtab problems into an equation, a data table and parameter bounds."""
