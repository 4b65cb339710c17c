"""A coded MIMO link: Sionna's 5G LDPC code, and three rounds between `detect` and its decoder.

It needs the extra `sionna`.
"""

import sys

import torch
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

import unrolled_vamp as uvamp

SNR_DB, SENDERS = 16.0, 16
blocks = 10 if "--quick" in sys.argv else 200
torch.manual_seed(0)

qam, channels = uvamp.QAM(16), uvamp.Rayleigh(16, SENDERS)
encoder = LDPC5GEncoder(768, 1024, num_bits_per_symbol=4, device="cpu")
decoder = LDPC5GDecoder(encoder, device="cpu")
# Unclipped, its output less its input is what the code alone says of each bit.
soft = LDPC5GDecoder(encoder, hard_out=False, return_infobits=False, llr_max=None, device="cpu")

message = torch.randint(2, (blocks, 768)).float()
x = qam.modulate(encoder(message).reshape(-1, SENDERS, 4))  # A block fills 16 vectors.
H, noise_variance = channels.batch(len(x)), channels.noise_variance(SNR_DB)
y = uvamp.GaussianNoise(noise_variance).sample((H @ x[..., None])[..., 0])

prior = None
for number in (1, 2, 3):
    extrinsic = uvamp.detect(H, y, qam, noise_variance, prior_llr=prior).extrinsic
    logits = -extrinsic.reshape(blocks, -1)  # Sionna's LLRs are positive for a 1, ours for a 0.
    # Belief propagation that has not converged is too sure, so its LLRs are scaled down.
    prior = 0.7 * (logits - soft(logits)).reshape(extrinsic.shape)
    print(
        f"round {number}: {(decoder(logits) != message).any(1).sum()} of {blocks} blocks are wrong"
    )
