.PHONY: demo demo-grades

DEMO := _build/demo
DEMO_LABS ?= single-batch how-deep

demo: book
	@$(MAKE) --no-print-directory demo-grades
	@echo
	@echo "The site: $(CURDIR)/_build/html/index.html"

demo-grades: $(VENV)
	@rm -rf $(DEMO)
	@set -e; for lab in $(DEMO_LABS); do \
		echo; \
		$(BIN)/python -m willitfit_grader.authoring.sample_class $$lab $(DEMO)/$$lab/submissions; \
		$(BIN)/willitfit grade $$lab $(DEMO)/$$lab/submissions --out $(DEMO)/$$lab/graded; \
	done
