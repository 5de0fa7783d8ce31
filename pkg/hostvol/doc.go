// Package hostvol is for a program that is a whole CSI driver with a plugin of its own. The example shows one.
//
// The program implements Plugin, and passes it to Open. The packages controller and node serve the Manager that this
// returns. The subpackages have the driver's own plugins.
package hostvol
