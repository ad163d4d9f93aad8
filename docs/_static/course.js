// A figure opens at its full size, which a phone can pan.
function enlarge(figure) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged" });
  const close = Object.assign(document.createElement("button"), { textContent: "Close" });
  dialog.append(close, Object.assign(new Image(), { src: figure.src, alt: figure.alt }));
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

// A search result quotes the page's source, in which a formula is still LaTeX.
function withoutLatex(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  for (const formula of page.querySelectorAll(".math")) {
    const latex = formula.textContent.trim().slice(2, -2);
    formula.replaceWith(/[\\{^_]/.test(latex) ? "[formula]" : latex);
  }
  return page.documentElement.outerHTML;
}

document.addEventListener("DOMContentLoaded", () => {
  for (const figure of document.querySelectorAll("article img:not(a img)")) {
    const button = Object.assign(document.createElement("button"), { className: "enlarge", title: "Enlarge" });
    figure.replaceWith(button);
    button.append(figure);
    button.addEventListener("click", () => enlarge(figure));
  }
  if (typeof Search !== "undefined") {
    const { htmlToText } = Search;
    Search.htmlToText = (html, anchor) => htmlToText(withoutLatex(html), anchor);
  }
});
