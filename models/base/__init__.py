"""What every other package uses: errors, units, files, tables, option declarations and operators."""
