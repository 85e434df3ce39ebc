// Persistence: settings are in Web Storage; conversations are in IndexedDB, because images exceed the Web Storage quota.

// Reads or writes a setting. If the browser blocks storage, the value is not persisted.
function accessSetting(storageName, name, value) {
  try {
    if (value !== undefined) window[storageName].setItem(`runnel.${name}`, value);
    return window[storageName].getItem(`runnel.${name}`) ?? "";
  } catch {
    return value ?? "";
  }
}

// A record is {id, title, updated, turns}, with the turns of turns.js. A change to either needs a new version here, and
// a step in onupgradeneeded that converts the old records.
const DATABASE_VERSION = 1;

let database = null;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const openRequest = indexedDB.open("runnel", DATABASE_VERSION);
    openRequest.onupgradeneeded = () => openRequest.result.createObjectStore("chats", {keyPath: "id"});
    openRequest.onerror = () => reject(openRequest.error);
    openRequest.onsuccess = () => {
      // An open connection would block a schema upgrade in another tab.
      openRequest.result.onversionchange = () => openRequest.result.close();
      resolve(openRequest.result);
    };
  });
}

// Resolves to the result of the request from `createRequest`. On failure, shows the error and resolves to undefined.
async function runChatTransaction(mode, createRequest) {
  try {
    const transaction = (await (database ??= openDatabase())).transaction("chats", mode);
    const request = createRequest(transaction.objectStore("chats"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch (error) {
    showError(`This browser cannot store conversations: ${error.message || error.name}`);
  }
}

const chatStore = {
  get: (id) => runChatTransaction("readonly", (store) => store.get(id)),
  getAll: () => runChatTransaction("readonly", (store) => store.getAll()),
  // Stores `record` with `turns`. If another tab has stored that id since this tab read it, both versions are kept:
  // `record` takes `fallbackId`.
  put: (record, turns, fallbackId) => runChatTransaction("readwrite", (store) => Object.assign(store.get(record.id), {
    onsuccess: ({target: {result: previous}}) => {
      if (previous && previous.updated !== record.updated) record.id = fallbackId;
      record.updated = Math.max(Date.now(), record.updated + 1);
      store.put({...record, turns});
    },
  })),
  delete: (id) => runChatTransaction("readwrite", (store) => store.delete(id)),
};
