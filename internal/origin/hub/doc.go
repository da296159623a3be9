// Package hub reads models from the Hugging Face hub. Importing it registers
// hf://[models/]org/name[@revision][/file].
//
// It takes the settings of the hub's Python client, and reads that client's
// cache without ever writing there. The token goes to the endpoint alone, and
// neither it nor a signed address is put in an error.
package hub
