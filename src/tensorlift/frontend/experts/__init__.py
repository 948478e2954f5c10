"""Rewrites code that runs every expert on every token and masks the results, so that it runs only the chosen experts.

`guards` proves which values vanish unless their expert is chosen, `stacking` turns a loop's terms into one batch, and
`picking` moves the choice through that batch down to its weights. `proofs` checks what tracing a loop assumed.
"""
