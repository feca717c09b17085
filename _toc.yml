format: jb-book
root: book/index
parts:
  - caption: The core course
    chapters:
      - {file: book/start-here, title: "0. Start here"}
      - {file: book/anatomy, title: "1. Memory anatomy ★"}
      - {file: book/activations, title: "2. Activations ★"}
      - {file: book/mini-batching, title: "3. Mini-batching ★"}
      - {file: book/width-and-depth, title: "4. Width and depth"}
      - {file: book/optimizer-state, title: "5. Optimizer state ★"}
      - {file: book/half-precision, title: "6. Half precision ★"}
      - {file: book/checkpointing, title: "7. Checkpointing ★"}
  - caption: Going further
    chapters:
      - {file: book/leaks, title: "8. Leaks in notebooks"}
      - {file: book/inference, title: "9. Fine-tuning, saving and inference"}
      - {file: book/allocator, title: "10. The allocator"}
      - {file: book/transformers, title: "11. Transformers"}
      - {file: book/multi-gpu, title: "12. More than one GPU"}
      - {file: book/quantization, title: "13. Quantization"}
      - {file: book/compile, title: "14. torch.compile"}
      - {file: book/will-it-fit, title: "15. Will it fit?"}
  - caption: Appendices
    chapters:
      - file: book/cheat-sheet
      - file: book/oom
      - file: book/folklore
      - file: book/help
      - file: book/glossary
      - file: book/reference
      - file: book/instructors
