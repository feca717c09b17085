// Starts a deck, and shrinks a slide's body until it fits, also when an answer unfolds.
function fit() {
  const body = Reveal.getCurrentSlide().querySelector(".body");
  if (!body) return;
  for (let zoom = 1.6; zoom > 0.5; zoom -= 0.05) {
    body.style.zoom = zoom;
    if (body.parentElement.scrollHeight <= Reveal.getConfig().height && body.scrollWidth <= body.clientWidth) break;
  }
}
Reveal.initialize({ width: 1120, height: 700, center: false, hash: true, slideNumber: true, transition: "none", scrollActivationWidth: null, plugins: [RevealNotes] });
for (const event of ["ready", "slidechanged"]) Reveal.on(event, fit);
for (const event of ["toggle", "change"]) document.addEventListener(event, fit, true);
// Space and Enter belong to a control that has the focus.
document.addEventListener("keydown", (event) => {
  if (event.key === " " && event.target.matches("summary, button")) event.stopPropagation();
}, true);
