// The diagram viewer. Graphviz has laid out every view beforehand, so it needs no kernel.

// A diagram's smallest text is 10 units high, so at this scale it has 10 px.
const READABLE = 1, ROOMY = 1.2, LARGEST = 4;
const LOWEST = 140, TALLEST = 720, MARGIN = 8;
const ZOOM_STEP = 1.25, PAN_STEP = 60, CLICK_SLACK = 4;
const PNG_SCALE = 2, PNG_SIDE = 8000;
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const parseSvg = (text) => new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
const fromBase64 = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));

// Children that are strings become text, never markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function button(text, title, onclick) {
  return Object.assign(element("button", { type: "button", title, "aria-label": title }, text), { onclick });
}

async function unpack(packed) {
  const stream = new Blob([fromBase64(packed)]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// A view under its caption, in its own colours whatever the theme.
function captioned(svg, caption) {
  const drawing = svg.cloneNode(true);
  drawing.removeAttribute("style");
  drawing.querySelectorAll(".lm-sign, title").forEach((control) => control.remove());
  const [, , width, height] = drawing.getAttribute("viewBox").split(" ").map(Number);
  const top = 16 * caption.length + 12, font = "11px monospace";
  const ruler = Object.assign(element("canvas", {}).getContext("2d"), { font });
  const total = Math.ceil(Math.max(width, ...caption.map((line) => ruler.measureText(line).width + 28)));
  const lines = caption.map((line, row) =>
    shape("text", { x: 14, y: 22 + 16 * row, style: `font:${row ? "" : "bold "}${font}` }, line));
  filled(drawing, { x: (total - width) / 2, y: top, width, height }, []);
  const paper = shape("rect", { width: "100%", height: "100%", fill: "white" });
  return shape("svg", { width: total, height: top + height }, paper, ...lines, drawing);
}

async function asPng(url) {
  const picture = element("img", { src: url });
  await picture.decode();
  const scale = Math.min(PNG_SCALE, PNG_SIDE / Math.max(picture.width, picture.height));
  const canvas = element("canvas", { width: picture.width * scale, height: picture.height * scale });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

class Viewer {
  constructor(frame, { views, caption }) {
    Object.assign(this, { frame, views, caption, x: 0, y: 0, scale: 1 });
    // The view with no fold open: the usual one, or that with every box.
    this.usual = this.closed = views[0];
    this.detailed = views.slice(1).find((view) => view.opens === null);
    this.stage = element("div", {
      class: "lm-stage", tabindex: 0, role: "group",
      "aria-label": "Referrer diagram. Arrow keys move it, plus and minus zoom, 0 fits it, 1 resets it.",
    });
    this.leftOut = element("span", { class: "lm-faint" });
    this.more = button("", "Show or hide the smaller objects", () => this.toggleDetail());
    this.more.hidden = !this.detailed;
    const hint = element("span", { class: "lm-faint lm-hint" }, "Drag to move. Click, then scroll to zoom.");
    frame.replaceChildren(this.toolbar(), this.stage, element("div", { class: "lm-bar" }, this.leftOut, this.more, hint));
    frame.classList.add("lm-viewer");
    this.listenToPointer();
    this.stage.onkeydown = (event) => this.press(event);
    this.show(this.usual);
    // It has no size until its finding is chosen.
    new ResizeObserver(() => requestAnimationFrame(() => this.resized())).observe(this.stage);
  }

  toolbar() {
    const fullScreen = button("Full screen", "Full screen", () =>
      document.fullscreenElement ? document.exitFullscreen() : this.frame.requestFullscreen());
    fullScreen.hidden = !document.fullscreenEnabled;
    return element("div", { class: "lm-bar" },
      button("−", "Zoom out", () => this.zoom(1 / ZOOM_STEP)),
      button("+", "Zoom in", () => this.zoom(ZOOM_STEP)),
      button("Fit", "Fit the whole diagram", () => this.fit()),
      button("Reset", "Reset to a readable size", () => this.reset()),
      fullScreen,
      element("span", { class: "lm-faint lm-hint" }, "Save"),
      button("SVG", "Save as SVG", () => this.save("svg")),
      button("PNG", "Save as PNG", () => this.save("png")));
  }

  show(view) {
    this.view = view;
    this.svg = parseSvg(view.svg);
    [, , this.width, this.height] = this.svg.getAttribute("viewBox").split(" ").map(Number);
    this.stage.replaceChildren(filled(this.svg, { width: this.width, height: this.height }, []));
    this.leftOut.textContent = view.leftOut;
    this.more.textContent = this.closed === this.usual ? "Show more" : "Show less";
  }

  box(number) {
    return this.svg.querySelector(`.lm-box-${number}`);
  }

  // Only once it is on the page does a box have a size.
  decorate() {
    // Graphviz measures text otherwise than a browser does, and so sets it off centre.
    const centres = [...this.svg.querySelectorAll(".node")].map((box) => [box, box.firstElementChild.getBBox()]);
    for (const [box, { x, width }] of centres) {
      for (const text of box.querySelectorAll("text")) filled(text, { x: x + width / 2, "text-anchor": "middle" }, []);
    }
    for (const view of this.views) {
      const box = view.opens !== null && this.box(view.opens);
      if (!box || box.classList.contains("lm-fold")) continue;
      const { x, y, width } = box.getBBox(), isOpen = view === this.view;
      const sign = shape("g", { class: "lm-sign", transform: `translate(${x + width - 2} ${y + 2})` },
        shape("circle", { r: 8 }), shape("path", { d: isOpen ? "M-4 0h8" : "M-4 0h8M0-4v8" }));
      const tip = shape("title", {}, isOpen ? "Click to fold" : "Click to open");
      filled(box, { tabindex: 0, role: "button", "aria-expanded": isOpen }, [sign, tip]).classList.add("lm-fold");
      box.addEventListener("click", () => this.change(isOpen ? this.closed : view, view.opens).focus());
      box.addEventListener("keyup", (event) => event.key === "Tab" && this.bringIntoSight(box));
    }
  }

  toggleDetail() {
    this.closed = this.closed === this.usual ? this.detailed : this.usual;
    this.change(this.closed, 0);
  }

  // The box with this number stays where it is on the screen, as far as it can. Gives it.
  change(view, number) {
    const before = this.centreOf(this.box(number));
    this.show(view);
    this.decorate();
    this.setHeight();
    this.place();
    const box = this.box(number) ?? this.box(0), after = this.centreOf(box);
    this.pan(before.x - after.x, before.y - after.y);
    this.fillStage();
    return box;
  }

  centreOf(box) {
    const inner = box.firstElementChild.getBoundingClientRect(), outer = this.stage.getBoundingClientRect();
    return { x: inner.x + inner.width / 2 - outer.x, y: inner.y + inner.height / 2 - outer.y };
  }

  bringIntoSight(box) {
    const { x, y } = this.centreOf(box), { clientWidth, clientHeight } = this.stage;
    if (x < 0 || x > clientWidth || y < 0 || y > clientHeight) this.pan(clientWidth / 2 - x, clientHeight / 2 - y);
  }

  resized() {
    const width = this.stage.clientWidth;
    if (!width || width === this.placedAt) return;
    this.placedAt = width;
    this.decorate();
    this.reset();
  }

  setHeight() {
    this.stage.style.height = `${clamp(Math.ceil(this.height * this.readableScale()) + 2, LOWEST, TALLEST)}px`;
  }

  readableScale() {
    const tallest = document.fullscreenElement ? this.stage.clientHeight : TALLEST - 2;
    return clamp(Math.min(this.stage.clientWidth / this.width, tallest / this.height), READABLE, ROOMY);
  }

  fittingScale() {
    return Math.min(this.stage.clientWidth / this.width, this.stage.clientHeight / this.height, ROOMY);
  }

  // As much as can be read, around the first of the user's names.
  reset() {
    this.setHeight();
    this.scale = this.readableScale();
    this.place();
    const first = this.centreOf(this.svg.querySelector(".lm-name") ?? this.box(0));
    this.x += this.stage.clientWidth / 2 - first.x;
    this.y += this.stage.clientHeight / 2 - first.y;
    this.fillStage();
  }

  fit() {
    this.scale = this.fittingScale();
    this.fillStage();
  }

  // Centres what fits, and leaves no gap beside what does not.
  fillStage() {
    const placed = (at, spare) => (spare >= 0 ? spare / 2 : clamp(at, spare, 0));
    this.x = placed(this.x, this.stage.clientWidth - this.width * this.scale);
    this.y = placed(this.y, this.stage.clientHeight - this.height * this.scale);
    this.place();
  }

  zoom(factor, x = this.stage.clientWidth / 2, y = this.stage.clientHeight / 2) {
    const ratio = clamp(this.scale * factor, Math.min(this.fittingScale(), READABLE / 2), LARGEST) / this.scale;
    this.scale *= ratio;
    this.pan((x - this.x) * (1 - ratio), (y - this.y) * (1 - ratio));
  }

  // Some of the diagram always stays in sight.
  pan(right, down) {
    this.x = clamp(this.x + right, PAN_STEP - this.width * this.scale, this.stage.clientWidth - PAN_STEP);
    this.y = clamp(this.y + down, PAN_STEP - this.height * this.scale, this.stage.clientHeight - PAN_STEP);
    this.place();
  }

  // A shadow lies along each edge behind which the diagram goes on.
  place() {
    const { x, y, scale, stage } = this;
    this.svg.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    const beyond = {
      left: -x, right: x + this.width * scale - stage.clientWidth,
      top: -y, bottom: y + this.height * scale - stage.clientHeight,
    };
    for (const [side, hidden] of Object.entries(beyond)) stage.classList.toggle(`lm-more-${side}`, hidden > MARGIN);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, target } = event;
    if (key in ARROWS) this.pan(...ARROWS[key].map((sign) => sign * PAN_STEP));
    else if (key === "+" || key === "=") this.zoom(ZOOM_STEP);
    else if (key === "-") this.zoom(1 / ZOOM_STEP);
    else if (key === "0") this.fit();
    else if (key === "1") this.reset();
    else if ((key === "Enter" || key === " ") && target !== this.stage) target.dispatchEvent(new Event("click"));
    else return;
    event.preventDefault();
  }

  // The wheel zooms only from a click until the pointer leaves, so that one can scroll past. A pinch sets ctrlKey.
  listenToPointer() {
    const { stage } = this;
    let held = null;
    stage.onpointerdown = (event) => {
      if (event.button || !event.isPrimary) return;
      held = event;
      stage.classList.add("lm-active");
    };
    stage.onpointermove = (event) => {
      if (held?.pointerId !== event.pointerId) return;
      const right = event.clientX - held.clientX, down = event.clientY - held.clientY;
      if (!stage.hasPointerCapture(event.pointerId) && Math.hypot(right, down) < CLICK_SLACK) return;
      stage.setPointerCapture(event.pointerId); // so a drag that starts on a fold is no click on it
      held = event;
      this.pan(right, down);
    };
    stage.onpointerup = stage.onpointercancel = () => (held = null);
    stage.onpointerleave = (event) => {
      held = null;
      if (event.pointerType !== "touch") stage.classList.remove("lm-active");
    };
    stage.onblur = () => held || stage.classList.remove("lm-active");
    stage.addEventListener("wheel", (event) => {
      if (!(event.ctrlKey || event.metaKey || stage.classList.contains("lm-active"))) return;
      event.preventDefault();
      event.stopPropagation();
      const { x, y } = stage.getBoundingClientRect();
      const pixels = event.deltaY * (event.deltaMode ? 16 : 1);
      this.zoom(Math.exp(-clamp(pixels, -40, 40) / 200), event.clientX - x, event.clientY - y);
    }, { passive: false });
  }

  async save(format) {
    const svg = captioned(this.svg, [...this.caption, this.view.leftOut].filter(Boolean));
    const url = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
    const link = element("a", { download: `leak.${format}`, href: format === "png" ? await asPng(url) : url });
    // VS Code saves only through a link that is on the page.
    this.frame.append(link);
    link.click();
    link.remove();
  }
}
