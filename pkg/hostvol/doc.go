// Package hostvol manages one node's volumes and snapshots: their names, life cycle, replay and capacity.
//
// Open returns a Manager, which the packages controller and node serve over CSI. Storage comes from a Plugin: the
// subpackages have the driver's own, and the example shows a whole driver with one more.
//
// This package is only the public face of the driver's engine. Its types are aliases, whose fields are described
// where they are declared, and its functions forward.
package hostvol
