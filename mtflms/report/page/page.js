// What the whole page shares. Text from the run reaches the page only as text nodes, never as markup.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function embedded(id) {
  return JSON.parse(document.getElementById(id).textContent);
}

function sizeUnit(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return [["B", "KiB", "MiB", "GiB", "TiB"][power], 1024 ** power];
}

function formatSize(bytes) {
  const [unit, scale] = sizeUnit(bytes);
  const amount = bytes / scale;
  return `${amount.toFixed(amount >= 100 || scale === 1 ? 0 : amount >= 10 ? 1 : 2)} ${unit}`;
}

function setUpTheme() {
  const root = document.documentElement;
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    root.dataset.theme = dark ? "dark" : "light";
    button.textContent = dark ? "Light" : "Dark";
  };
  apply(system.matches);
  system.addEventListener("change", () => apply(system.matches));
  button.addEventListener("click", () => apply(root.dataset.theme !== "dark"));
}

async function copy(button) {
  const text = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(text);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

setUpTheme();
for (const button of document.querySelectorAll(".copyable button")) {
  button.addEventListener("click", () => copy(button));
}
for (const button of document.querySelectorAll(".more")) {
  const label = button.textContent;
  button.addEventListener("click", () => {
    const folded = button.parentElement.classList.toggle("folded");
    button.textContent = folded ? label : "Show fewer";
    button.setAttribute("aria-expanded", !folded);
  });
}
