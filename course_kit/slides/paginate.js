// Divides each section of the outline into slides. Only the browser knows how much fits, since fonts differ.

const WIDTH = 1280, HEIGHT = 720;
const FIGURE_WIDTH = 1200, FIGURE_HEIGHT = 500, BESIDE_WIDTH = 760, LARGEST_SCALE = 1.7;
// From the easiest to read to the one that holds most. `scale` is the smallest that a figure may get.
const LAYOUTS = [
  { scale: 1.1 },
  { scale: 1.1, beside: true },
  { scale: 1, tight: true },
  { scale: 0.9, tight: true, beside: true },
  { scale: 0.8, tight: true },
];
const [ROOMY, , TIGHT] = LAYOUTS;
const UNDIVIDED = "tr, thead, caption, img, svg, mjx-container, style, script";

const outline = document.querySelector("#outline");
const roleOf = (block) => block?.dataset.role;

class Slide {
  constructor(header) {
    this.page = document.createElement("div");
    this.body = document.createElement("main");
    this.page.append(header.cloneNode(true), this.body);
    this.use(ROOMY);
    outline.append(this.page);
  }

  use(layout) {
    this.layout = layout;
    this.page.className = `page ${layout.tight ? "tight" : ""} ${layout.beside ? "beside" : ""}`;
    this.page.style.setProperty("--scale", layout.scale);
  }

  get isEmpty() {
    return !this.body.hasChildNodes();
  }

  get fits() {
    return this.body.scrollHeight <= this.body.clientHeight && this.body.scrollWidth <= this.body.clientWidth;
  }

  // Adds all the blocks in the first layout that holds them, or else adds none.
  add(blocks, layouts = [this.layout]) {
    const before = this.layout;
    this.body.append(...blocks);
    for (const layout of layouts) {
      this.use(layout);
      if (this.fits && (!layout.beside || this.hasNarrowResults())) return true;
    }
    for (const block of blocks) block.remove();
    this.use(before);
    return false;
  }

  hasNarrowResults() {
    const results = [...this.body.querySelectorAll('[data-role="result"]')];
    return results.every((result) => result.offsetWidth < BESIDE_WIDTH);
  }

  // Moves the start of `source` into `target`, as far as it fits. A child is divided only if it is the first.
  fill(target, source) {
    let hasContent = false;
    for (const child of [...source.childNodes]) {
      target.append(child);
      if (this.fits) {
        hasContent ||= isContent(child);
        continue;
      }
      source.prepend(child);
      return hasContent || this.fillWithPart(target, child);
    }
    return hasContent;
  }

  fillWithPart(target, node) {
    if (node instanceof Text) {
      const words = node.data.match(/\s*\S{1,80}/g) ?? [];
      if (words.length < 2) return false;
      const source = node.parentNode;
      node.replaceWith(...words);
      return this.fill(target, source);
    }
    if (!(node instanceof Element) || node.matches(UNDIVIDED)) return false;
    const part = target.appendChild(node.cloneNode(false));
    if (!this.fill(part, node)) {
      node.prepend(...part.childNodes);
      part.remove();
      return false;
    }
    if (part.tHead) node.prepend(part.tHead.cloneNode(true));
    return true;
  }

  enlargeFigures() {
    if (!this.body.querySelector("img")) return;
    for (let scale = LARGEST_SCALE; scale > this.layout.scale; scale -= 0.05) {
      this.page.style.setProperty("--scale", scale);
      if (this.fits) return;
    }
    this.use(this.layout);
  }
}

function isContent(node) {
  if (node instanceof Element) return !node.matches("thead, caption, colgroup, style, script, .question");
  return node instanceof Text && node.data.trim() !== "";
}

// Returns a copy of `block` that appears at the same press of the key as `companion`.
function copyOf(block, companion) {
  const copy = block.cloneNode(true);
  copy.dataset.step = companion.dataset.step;
  return copy;
}

// Tells whether `block` would make no sense at the bottom of a slide, without `next`.
function introduces(block, next) {
  if (roleOf(block) !== "prose") return false;
  const isQuestion = next.querySelector("blockquote, .details");
  return roleOf(next) !== "prose" || isQuestion || block.textContent.trim().endsWith(":") || block.querySelector("h4");
}

class Section {
  constructor(header) {
    this.header = header;
    this.slides = [new Slide(header)];
  }

  get slide() {
    return this.slides.at(-1);
  }

  startSlide() {
    if (!this.slide.isEmpty) this.slides.push(new Slide(this.header));
  }

  // Adds the blocks to this slide, or to a new one together with the paragraphs that introduce them.
  addTogether(blocks) {
    const previous = this.slide, earlier = [...previous.body.children];
    if (!previous.layout.beside && previous.add(blocks)) return true;
    let start = earlier.length;
    while (introduces(earlier[start - 1], earlier[start] ?? blocks[0])) start--;
    for (; start < earlier.length; start++) {
      if (start === 0) {
        if (previous.add(blocks, [TIGHT])) return true;
        continue;
      }
      this.startSlide();
      if (this.slide.add([...earlier.slice(start), ...blocks], [ROOMY, TIGHT])) return true;
      this.slides.pop().page.remove();
      previous.body.append(...earlier.slice(start));
    }
    return false;
  }

  addBlock(block) {
    if (this.addTogether([block])) return;
    this.startSlide();
    while (!this.slide.add([block], [ROOMY, TIGHT])) {
      if (this.narrow(block)) continue;
      if (!this.slide.fillWithPart(this.slide.body, block)) return this.shrink(block);
      this.startSlide();
    }
  }

  // Scales down a block that is too wide, such as a table with many columns.
  narrow(block) {
    const { body } = this.slide;
    body.append(block);
    const ratio = body.clientWidth / body.scrollWidth, zoom = Number(block.style.zoom || 1);
    block.remove();
    if (ratio === 1 || zoom < 0.2) return false;
    block.style.zoom = zoom * ratio * 0.99;
    return true;
  }

  // Scales down a block that is too high and cannot be divided.
  shrink(block) {
    this.slide.body.append(block);
    for (let zoom = 0.95; !this.slide.fits && zoom > 0.05; zoom *= 0.95) block.style.zoom = zoom;
  }

  // Shows a cell's results with their explanation. If that takes several slides, each of them repeats the results.
  // The paragraph that introduced the cell is repeated too, where there is room.
  addResults(results, explanation, introduction) {
    if (this.addTogether([...results, ...explanation])) return;
    if (roleOf(this.slide.body.lastElementChild) === "prose" && this.addTogether(results)) {
      if (!explanation.length) return;
      results = results.map((result) => copyOf(result, explanation[0]));
    }
    this.startSlide();
    const all = [...results, ...explanation];
    const layouts = explanation.length ? [ROOMY] : [ROOMY, TIGHT];
    if (introduction && this.slide.add([copyOf(introduction, results[0]), ...all], layouts)) return;
    if (this.slide.add(all, LAYOUTS.slice(0, 3))) return;
    if (!explanation.length) return results.forEach((result) => this.addBlock(result));
    if (!this.slide.add([...results, explanation[0]], LAYOUTS)) {
      this.addBlock(results[0]);
      if (results.length > 1) return this.addResults(results.slice(1), explanation);
      return explanation.forEach((block) => this.addBlock(block));
    }
    for (const block of explanation.slice(1)) {
      if (this.slide.add([block])) continue;
      this.startSlide();
      const copies = results.map((result) => copyOf(result, block));
      while (copies.length && !this.slide.add([...copies, block], LAYOUTS)) copies.shift();
      if (!copies.length) this.addBlock(block);
    }
  }
}

function slidesOf(article) {
  const [header, ...children] = article.children;
  article.remove();
  const blocks = children.filter((block) => roleOf(block) !== "notes");
  const takeAll = (role) => {
    const end = blocks.findIndex((block) => roleOf(block) !== role);
    return blocks.splice(0, end < 0 ? blocks.length : end);
  };
  const section = new Section(header);
  while (blocks.length) {
    if (roleOf(blocks[0]) !== "result") {
      section.addBlock(blocks.shift());
      continue;
    }
    const [text, code] = [...section.slide.body.children].slice(-2);
    const introduction = roleOf(text) === "prose" && roleOf(code) === "code" ? text : undefined;
    section.addResults(takeAll("result"), takeAll("explanation"), introduction);
  }
  let [owner] = section.slides;
  for (const block of children) {
    if (roleOf(block) === "notes") (owner.notes ??= []).push(block);
    else owner = section.slides.find((slide) => slide.body.contains(block)) ?? owner;
  }
  return section.slides;
}

// After a slide's first step, each further step and each hidden answer waits for a press of the key.
function markFragments(body) {
  let index = -1, step = body.firstElementChild?.dataset.step;
  const mark = (element) => {
    element.classList.add("fragment");
    element.dataset.fragmentIndex = index;
  };
  for (const block of body.children) {
    if (block.dataset.step !== step) index++;
    step = block.dataset.step;
    if (index >= 0) mark(block);
    for (const answer of block.querySelectorAll(".question + .answer")) {
      index++;
      mark(answer);
    }
  }
}

function present(slide) {
  slide.enlargeFigures();
  markFragments(slide.body);
  const section = document.createElement("section");
  section.append(slide.page);
  if (slide.notes) {
    const aside = section.appendChild(document.createElement("aside"));
    aside.className = "notes";
    aside.append(...slide.notes);
  }
  document.querySelector(".slides").append(section);
}

await MathJax.startup.promise;
for (const image of outline.querySelectorAll("img")) {
  await image.decode().catch(() => image.replaceWith(image.alt));
  const width = parseInt(image.getAttribute("width")) || image.naturalWidth;
  const widthAtFullHeight = (FIGURE_HEIGHT * image.naturalWidth) / image.naturalHeight;
  image.style.setProperty("--width", `${Math.min(width, FIGURE_WIDTH, widthAtFullHeight)}px`);
}
for (const article of [...outline.children]) slidesOf(article).forEach(present);
outline.remove();
Reveal.initialize({
  width: WIDTH,
  height: HEIGHT,
  margin: 0,
  maxScale: 10,
  center: false,
  controls: false,
  hash: true,
  slideNumber: "c/t",
  transition: "none",
  scrollActivationWidth: 0,
});
Reveal.addKeyBinding({ keyCode: 83, key: "S", description: "Show or hide the notes" }, () =>
  Reveal.configure({ showNotes: !Reveal.getConfig().showNotes }),
);
