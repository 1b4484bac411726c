# Full fine-tuning. optimizer.lr then defaults to 1e-6.
defaults: [/schema/LoraSettings@_here_, _self_]
rank: 0
