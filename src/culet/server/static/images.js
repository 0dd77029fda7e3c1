// The images that wait to go with the next message.

import { element } from "./markdown.js";

export const picture = (url) => Object.assign(element("img"), { src: url, alt: "Attached image" });

export class ImageTray {
  constructor(node) {
    this.node = node;
  }

  get isEmpty() {
    return !this.node.hasChildNodes();
  }

  // Files of other kinds are passed over.
  async add(files) {
    for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
      const button = element("button", picture(await dataUrl(file)));
      this.node.append(Object.assign(button, { title: "Remove", onclick: () => button.remove() }));
    }
  }

  // Empties the tray, and returns the data URL of each image.
  take() {
    const urls = [...this.node.querySelectorAll("img")].map(({ src }) => src);
    this.node.replaceChildren();
    return urls;
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
