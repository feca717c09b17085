.PHONY: book page calculator

# Pages run side by side, and some fill the card. `make book WILLITFIT_GPU=` takes a real GPU.
book page: export WILLITFIT_GPU ?= t4

# Only pages whose code changed run again, unless willitfit/, torch or the GPU changed.
book: $(VENV)
	$(BIN)/jupyter-book build . --warningiserror --keep-going --quiet

# `make page PAGE=anatomy` builds one page by itself and takes screenshots of it.
page: $(VENV)
	$(BIN)/python book/_ext/preview.py $(PAGE)

# Measures the calculator's data again, and then the runs that its tests compare with. See docs/calculator.md.
# Not with `-m`: a watched run takes over `__main__`, where the workers would then miss their functions.
calculator: .venvs/libraries/.installed
	PYTHONPATH=book/_ext .venvs/libraries/bin/python -c "from calculator_data import build; build.main()"
	PYTHONPATH=book/_ext .venvs/libraries/bin/python -c "from calculator_data import checks; checks.main()"
