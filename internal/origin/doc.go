// Package origin reads models that live on the Hugging Face hub or in an object store.
package origin
