# The virtual GPU on other releases of torch, and its benchmarks. None of this is part of CI.
.PHONY: test-torches benchmark-virtual sweep-operators

COLAB_PYTHON ?= python3.13
OTHER_TORCHES := torch-2.11 torch-cuda12 torch-newest
TEST_PACKAGES := torchvision matplotlib nvidia-ml-py tqdm transformers peft accelerate pytest expecttest hypothesis
CORE_TESTS := tests/virtual tests/gpu --ignore tests/gpu/test_lab_answers.py  # verify-cards has the labs

# Colab's Python and releases, from the GitHub repository googlecolab/backend-info. PyPI's torch is for CUDA 13.
COLAB_PACKAGES := 'torch==2.11.*' ipython==7.34.0 ipykernel==6.17.1 matplotlib==3.10.0 numpy==2.1.3 scikit-learn==1.6.1
.venvs/torch-2.11/.installed:
	test -x $(@D)/bin/python || $(COLAB_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(COLAB_PACKAGES) $(TEST_PACKAGES)
	touch $@

# The last release that PyPI builds for CUDA 12.8, which some Colab images have.
.venvs/torch-cuda12/.installed:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'torch==2.10.*' $(TEST_PACKAGES) timm==1.0.24
	touch $@

# Delete the stamp file to look for a newer release.
.venvs/torch-newest/.installed:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade 'torch>=2.15' $(TEST_PACKAGES)
	touch $@

test-torches: $(VENV) $(OTHER_TORCHES:%=.venvs/%/.installed)
	status=0; for venv in $(^D); do \
		WILLITFIT_GPU=t4 $$venv/bin/python -c 'import willitfit; willitfit.setup()' && \
		WILLITFIT_GPU=t4 $$venv/bin/python -m pytest -q -m "not slow" $(CORE_TESTS) || status=1; \
	done; exit $$status

benchmark-virtual: $(VENV)
	$(BIN)/python benchmarks/virtual_speed.py
	$(BIN)/python benchmarks/operator_cost.py

sweep-operators: $(VENV)
	$(BIN)/python benchmarks/virtual_op_db.py --dtype float32 --samples 3
	$(BIN)/python benchmarks/virtual_op_db.py --dtype float16 --gpu a100
	$(BIN)/python benchmarks/virtual_op_db.py --dtype float32 --samples 3 --gpu l4
	$(BIN)/python benchmarks/virtual_op_db.py --dtype bfloat16 --gpu h100 --samples 3
