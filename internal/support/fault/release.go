//go:build !faults

package fault

// Point marks a place where a test may crash or hold the driver.
func Point(string) {}

// Error is a Point at which a test may also make the step fail.
func Error(string) error { return nil }
