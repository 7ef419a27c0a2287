# Replaced token detection (RTD): a small generator fills the masks, and the encoder finds the tokens that it changed.
name: rtd
masked_share: 1.0
replaced_share: 0.0
