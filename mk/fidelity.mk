.PHONY: fidelity

# Colab's torch with the other releases of cuDNN that published cases ran on. Each takes about 5 GB.
CUDNN_9.10 := nvidia-cudnn-cu12==9.10.2.21
CUDNN_9.27 := nvidia-cudnn-cu12==9.27.0.42
.venvs/torch-2.11-cudnn-%/.installed:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'torch==2.11.*' torchvision
	$(@D)/bin/python -m pip uninstall --quiet --yes nvidia-cudnn-cu13
	$(@D)/bin/python -m pip install --quiet --no-deps $(CUDNN_$*)
	touch $@

SOURCES_SOFTWARE := torch-2.11 torch-2.11-cudnn-9.10 torch-2.11-cudnn-9.27 torch-cuda12 libraries

# Replays the published real-GPU cases and writes the result between the markers in docs/fidelity.md.
fidelity: $(VENV) $(SOURCES_SOFTWARE:%=.venvs/%/.installed)
	mkdir -p _build
	$(BIN)/willitfit calibrate --published > _build/fidelity.md
	sed -i -e '/^<!-- make fidelity -->/,/^<!-- end -->/{/^<!--/!d}' docs/fidelity.md
	sed -i -e '/^<!-- make fidelity -->/r _build/fidelity.md' docs/fidelity.md
