"""One process as rank 0 of several. `native/nccl.c` answers for the other ranks on the card."""
