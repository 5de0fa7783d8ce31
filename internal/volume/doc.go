// Package volume holds the plain types and errors that every layer shares, and the one copy of each rule about
// them: which parameters, sizes and answers of a plugin are valid. It keeps no state. Names and IDs are in the
// package ident.
//
// pkg/hostvol exports many of these types by alias, so their fields and methods are part of the released API. That
// is why the rules are functions and not methods.
package volume
