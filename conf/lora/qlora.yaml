# An adapter on a 4-bit base: of rank 8, or like that in lora.init_from. Needs the qlora extra (bitsandbytes).
defaults: [/schema/LoraSettings@_here_, _self_]
quantize_base: true
