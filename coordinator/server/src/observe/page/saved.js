// The conversation as the browser keeps it. Images are too large for any store but IndexedDB.

/** @import { Question, SavedAnswer } from "./types.d.ts" */

/** It holds each question under twice its turn's number, and the answer under the next key. */
const STORE = "messages";

/** Tells the other tabs of a change, so that none writes over what it has not seen. */
export const otherTabs = new BroadcastChannel("coli-chat");

/** @type {Promise<IDBDatabase>} */
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("coli-chat");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/**
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest<T>} work
 * @returns {Promise<T>}
 */
async function transact(mode, work) {
  const transaction = (await database).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return request.result;
}

/** @returns {Promise<[Question, SavedAnswer][]>} */
export async function loadTurns() {
  const all = await transact("readonly", (store) => store.getAll());
  return all.flatMap((question, at) => (at % 2 ? [] : [[question, all[at + 1]]]));
}

/**
 * @param {number} turn
 * @param {SavedAnswer} answer
 * @param {Question} [question] A turn that is saved already needs none.
 */
export async function saveTurn(turn, answer, question) {
  await transact("readwrite", (store) => {
    if (question) store.put(question, 2 * turn);
    return store.put(answer, 2 * turn + 1);
  });
  // A tab that is told renders the whole conversation again, so a growing answer tells none.
  if (question) otherTabs.postMessage(null);
}

export async function forgetTurns() {
  await transact("readwrite", (store) => store.clear());
  otherTabs.postMessage(null);
}
