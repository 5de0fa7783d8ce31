// Package fault names the points at which tests crash the driver or make a step fail. Without the
// build tag "faults" they compile to nothing.
package fault
