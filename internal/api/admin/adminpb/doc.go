// Package adminpb is the wire protocol between the command line and a driver, generated from admin.proto.
package adminpb
