"""The look of every figure: one colour per kind of memory, and the style sheet of a view."""

# From Okabe and Ito's colour-blind-safe set. Each shows on a white page and on a dark one.
COLORS = {
    "parameters": "#1a7fc1",
    "gradients": "#e69f00",
    "optimizer state": "#cc79a7",
    "activations": "#009e73",
    "temporaries": "#d55e00",
    "other": "#b4b4b4",
    "workspace": "#66757f",
    "cached": "#8ccbf0",
    "context": "#ddcc77",
}

# For series that are no kind of memory. Lines differ in their dashes as well.
SERIES = ["#8468d9", "#d1495b", "#2aa5b8", "#999933", "#a9744f", "#7d8a99"]
DASHES = ["-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (9, 2))]

# Whatever a plot draws in this colour is shown in the page's own text colour, light or dark.
INK = "#222223"

_RULE = "1px solid rgba(128,128,128,.35)"
CSS = f"""
figure.wif{{display:block;container-type:inline-size;width:100%;max-width:44rem;margin:.4em 0;
text-align:left;font:14px/1.45 system-ui,sans-serif;color:inherit;background:none}}
.wif .wif-title{{font-weight:600;margin-bottom:.35em}}
.wif .wif-note{{margin:.35em 0;overflow-wrap:anywhere}}
.wif .wif-source{{font-size:12px;opacity:.8;margin-top:.3em}}
.wif svg{{display:block;width:100%;height:auto}}
.wif .wif-narrow{{display:none;max-width:400px}}
@container (max-width:480px){{.wif .wif-narrow{{display:block}}.wif .wif-wide{{display:none}}}}
.wif .wif-label{{display:flex;justify-content:space-between;gap:1em;margin-top:.55em;
font-size:13px;line-height:1.3}}
.wif .wif-label span{{overflow-wrap:anywhere}}
.wif .wif-label span+span{{text-align:right;font-variant-numeric:tabular-nums;flex:none;max-width:65%}}
.wif .wif-bar{{display:flex;position:relative;height:14px;border-bottom:{_RULE}}}
.wif .wif-bar i{{flex:none;box-shadow:inset -1px 0 rgba(0,0,0,.35)}}
.wif .wif-bar b{{position:absolute;top:0;bottom:-3px;border-left:2px dashed;margin-left:-2px}}
.wif .wif-legend{{display:flex;flex-wrap:wrap;gap:.1em 1em;margin:.5em 0;font-size:13px}}
.wif .wif-key{{display:inline-block;width:.8em;height:.8em;margin-right:.35em}}
.wif .wif-bar i,.wif .wif-key{{print-color-adjust:exact;-webkit-print-color-adjust:exact}}
.wif .wif-scroll{{overflow-x:auto;margin:.4em 0}}
figure.wif table{{display:table;table-layout:auto;border-collapse:collapse;width:auto;margin:0;
font-size:13px;color:inherit}}
figure.wif table tr{{background:none!important;color:inherit!important}}
figure.wif table th,figure.wif table td{{padding:.25em .9em .25em 0;border:0;border-bottom:{_RULE};
text-align:left;vertical-align:top;max-width:none}}
figure.wif table .wif-number{{text-align:right;font-variant-numeric:tabular-nums}}
figure.wif table td.wif-number{{white-space:nowrap}}
""".replace("\n", "")


def colors_for(names: list[str]) -> dict[str, str]:
    """Give each kind of memory its own colour, and any other name the next spare one."""
    spare = [name for name in names if name not in COLORS]
    return {name: COLORS.get(name) or SERIES[spare.index(name) % len(SERIES)] for name in names}
