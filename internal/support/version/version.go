// Package version tells which release this binary is.
package version

import "runtime/debug"

// stamp is set by the linker in release builds.
var stamp string

// String returns the release, and is never empty: CSI requires a vendor version.
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "v0.0.0-dev"
}
